package rtnl

import (
	"fmt"
	"testing"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestMatchFollowsRulesToEveryNextHop(t *testing.T) {
	kerneltest.Isolate(t)
	kerneltest.Sh(t, `ip link set lo up; echo 1 >/proc/sys/net/ipv4/ip_forward
		for i in 1 2; do
			ip link add e$i index 1$i type veth peer name p$i; ip link set e$i up; ip link set p$i up
			ip addr add 10.$i.0.2/24 dev e$i; ip addr add fd0$i::2/64 dev e$i nodad; ip nexthop add id $i via 10.$i.0.1 dev e$i
		done
		ip nexthop add id 3 group 1/2; ip route add 192.0.2.0/24 nhid 3
		ip nexthop add id 4 via fd02::1 dev e2; ip route add 2001:db8:1::/48 nhid 4 table 52
		ip route add default via 10.2.0.1 table 1000; ip rule add pref 7 from 10.1.0.0/24 lookup 1000
		ip route add default via fd01::1; ip route add default via fd02::1 table 52; ip -6 rule add pref 8 lookup 52
		ip rule add pref 9 to 198.51.100.0/24 fwmark 1 prohibit`)
	c, err := Dial()
	kerneltest.Must(t, err)
	defer c.Close()
	for flow, want := range map[Flow]string{
		{To: addr("192.0.2.9")}:                                 "192.0.2.0/24 0 11 10.1.0.1; 192.0.2.0/24 0 12 10.2.0.1; ",
		{To: addr("192.0.2.9"), From: addr("10.1.0.2")}:         "0.0.0.0/0 1000 12 10.2.0.1; ",
		{To: addr("192.0.2.9"), From: addr("10.1.0.9"), In: 11}: "0.0.0.0/0 1000 12 10.2.0.1; ",
		{To: addr("2001:db8::1")}:                               "::/0 52 12 fd02::1; ",
		{To: addr("2001:db8:1::1")}:                             "2001:db8:1::/48 52 12 fd02::1; ",
		{To: addr("2001:db8::1"), Out: 11}:                      "::/0 0 11 fd01::1; ",
		{To: addr("203.0.113.1"), Out: 11}:                      "",
	} {
		for _, compat := range []string{"1", "0"} {
			kerneltest.Sh(t, "echo %s >/proc/sys/net/ipv4/nexthop_compat_mode", compat)
			got := ""
			hops, err := c.Match(flow)
			for _, r := range hops {
				got += fmt.Sprintf("%s %d %d %s; ", r.Dst, r.Table, r.Link, r.Gateway)
			}
			if got != want || (err != nil) != (want == "") {
				t.Errorf("%+v, nexthop_compat_mode %s: got %q, %v; want %q", flow, compat, got, err, want)
			}
		}
	}

	rules, err := c.Rules(inet.IPv4)
	kerneltest.Must(t, err)
	if len(rules) != 5 || rules[1] != (Rule{Priority: 7, Table: 1000, From: prefix("10.1.0.0/24")}) ||
		rules[2] != (Rule{Priority: 9, Rejects: true, To: prefix("198.51.100.0/24"), Marked: true}) {
		t.Errorf("the rules are %+v", rules)
	}
}
