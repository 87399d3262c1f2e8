package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const groupPort = 7400

var testGroups = []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff15::123")}

// A member keeps what it hears in a group.
type member struct {
	*net.UDPConn
	mu    sync.Mutex
	heard []string
}

func join(h *lab.Host, group netip.Addr) *member {
	m := &member{}
	h.Must(func() error {
		link, err := net.InterfaceByName("eth0")
		if err == nil {
			network := map[bool]string{true: "udp4", false: "udp6"}[group.Is4()]
			m.UDPConn, err = net.ListenMulticastUDP(network, link, net.UDPAddrFromAddrPort(netip.AddrPortFrom(group, groupPort)))
		}
		return err
	})
	h.Lab.T.Cleanup(func() { _ = m.Close() })
	// Ten datagrams in fragments are more than the default holds.
	h.Lab.Must(m.SetReadBuffer(1 << 20))
	go func() {
		for data := make([]byte, 1<<16); ; {
			size, from, err := m.ReadFromUDPAddrPort(data)
			if err != nil {
				return
			}
			m.mu.Lock()
			m.heard = append(m.heard, fmt.Sprintf("%s from %s, %d bytes", bytes.TrimSpace(data[:size]), from.Addr().Unmap(), size))
			m.mu.Unlock()
		}
	}()
	return m
}

func (m *member) count(prefix string) (n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, line := range m.heard {
		if strings.HasPrefix(line, prefix) {
			n++
		}
	}
	return n
}

// shout sends with a socket's defaults, which are a TTL of 1.
func shout(h *lab.Host, group netip.Addr, text string, size int) {
	conn, err := h.Dial("udp", netip.AddrPortFrom(group, groupPort).String())
	h.Lab.Must(err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "%-*s", size, text)
	h.Lab.Must(err)
}

var shouts atomic.Int64

// waitHeard shouts until all members hear.
func waitHeard(from *lab.Host, group netip.Addr, members ...*member) {
	from.Lab.T.Helper()
	word := fmt.Sprintf("hello %d.", shouts.Add(1))
	took := from.Lab.Eventually(fmt.Sprint("all hear ", group, " from ", from.Name), func() error {
		shout(from, group, word, 0)
		if i := slices.IndexFunc(members, func(m *member) bool { return m.count(word) == 0 }); i >= 0 {
			return fmt.Errorf("member %d does not", i)
		}
		return nil
	})
	from.Lab.T.Logf("%s was heard after %v", group, took)
}

func TestMulticast(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3, Stack: lab.Dual, API: true, NoDaemon: true, Args: []string{"--multicast", "--network-policy"}})
	l.API.GrantPolicyRights()
	n1, n2, n3 := l.Nodes[0], l.Nodes[1], l.Nodes[2]
	n1.Sh("iptables -P FORWARD DROP")
	l.StartDaemons()
	l.WaitMesh()
	sender, near, far, third := n1.Pod(), n1.AddPod("near"), n2.Pod(), n3.Pod()

	var members [][]*member
	for _, group := range testGroups {
		both := []*member{join(near.Host, group), join(far.Host, group)}
		members = append(members, both)
		waitHeard(sender.Host, group, both...)
		lan, unasked := n1.Capture("eth0"), n3.Capture("eth0")
		for _, size := range []int{100, 1400, 9000} {
			for range 10 {
				shout(sender.Host, group, "counted", size)
			}
			waitHeard(sender.Host, group, both...)
			line := fmt.Sprintf("counted from %s, %d bytes", sender.IP(lab.FamilyOf(group)), size)
			if near, far := both[0].count(line), both[1].count(line); near != 10 || far != 10 {
				t.Errorf("%q was heard %d and %d times of 10", line, near, far)
			}
		}
		if copies := unasked.Stop().Containing("counted"); len(copies) > 0 {
			t.Errorf("a node with no member of %s got %d copies", group, len(copies))
		}
		if all := lan.Stop().Containing("counted"); len(all) != 30 || len(all.UDP(8472)) != 30 {
			t.Errorf("of %d frames on the uplink, %d were in the tunnel; want 30 of 30", len(all), len(all.UDP(8472)))
		}
		late := join(third.Host, group)
		waitHeard(far.Host, group, late, both[0])
		l.Must(late.Close())
	}
	const groupsOf = "k3snet.io/multicast"
	if got := l.API.GetNode(n2.Name).Annotations[groupsOf]; got != "239.1.2.3,ff15::123" {
		t.Errorf("n2 has published %q", got)
	}
	allHear := func() {
		t.Helper()
		for i, group := range testGroups {
			waitHeard(sender.Host, group, members[i]...)
		}
	}

	t.Log("Cyclone DDS finds its peer")
	pong := far.Start(lab.Cmd{Args: []string{lab.Need(t, "ddsperf"), "pong"}})
	ping := sender.Start(lab.Cmd{Args: []string{"ddsperf", "ping", "10Hz"}})
	l.Eventually("ddsperf measures a round trip", func() error {
		if log := ping.Log(); !strings.Contains(log, " mean ") {
			return errors.New(log)
		}
		return nil
	})
	ping.Kill()
	pong.Kill()

	t.Log("damage is repaired")
	for _, script := range []string{"nft delete table netdev k3snet-multicast", "ip link del k3snet.1", "ip link del cni0",
		fmt.Sprintf("bridge fdb del 01:00:5e:01:02:03 dev k3snet.1 dst %s", n2.IP(lab.V4))} {
		n1.Sh("%s", script)
		allHear()
	}

	t.Log("a querier on the bridge takes nothing away")
	n1.Sh("ip link set cni0 type bridge mcast_query_response_interval 1; ip link set cni0 type bridge mcast_querier 1")
	l.Consistently(200*time.Millisecond, "n2's member hears", func() error {
		waitHeard(sender.Host, testGroups[0], members[0][1])
		return nil
	})
	n1.Sh("ip link set cni0 type bridge mcast_querier 0")

	t.Log("a restart asks the pods again")
	n2.KillDaemon()
	n2.Sh("ip link set cni0 type bridge mcast_snooping 0; ip link set cni0 down; ip link set cni0 up")
	l.API.PatchNode(n2.Name, keys{"metadata": keys{"annotations": keys{groupsOf: "junk,224.0.0.1,10.0.0.1"}}})
	n2.StartDaemon()
	l.Eventually("n2's groups are back", func() error {
		if got := l.API.GetNode(n2.Name).Annotations[groupsOf]; !strings.HasPrefix(got, "239.1.2.3,") || !strings.HasSuffix(got, "ff15::123") {
			return errors.New(got)
		}
		return nil
	})
	allHear()

	t.Log("a pod's groups are limited, and others still join")
	greedy := n2.AddPod("greedy")
	greedy.Sh("for i in $(seq 200); do echo addr add ff15::$i:0/128 dev eth0 autojoin; done | ip -batch -")
	n2.WaitStatus("more groups than the limit")
	another := netip.MustParseAddr("239.9.9.9")
	waitHeard(sender.Host, another, join(far.Host, another))
	if count := strings.Count(l.API.GetNode(n2.Name).Annotations[groupsOf], ",") + 1; count > 32+5 {
		t.Errorf("n2 has published %d groups", count)
	}
	greedy.Remove()

	checkPolicyOnGroups(t, l, sender, members)

	t.Log("a group goes with its last member")
	l.Eventually("n1 sends nothing to n3", func() error {
		return n1.Kernel().Matching(fmt.Sprintf(`^fdb (01:00|33:33).* dst (%s|%s) `, n3.IP(lab.V4), n3.IP(lab.V6))).Equal(nil)
	})

	t.Log("nothing is left")
	const state = `k3snet-multicast|^fdb (01:00:5e|33:33)`
	n1.RestartDaemon("--multicast=false")
	n2.KillDaemon()
	_, err := n2.Command("uninstall", "--force", l.SourceFlag())
	l.Must(err)
	for _, n := range []*lab.Node{n1, n2} {
		l.Eventually(n.Name+" is clean", func() error {
			if groups, published := l.API.GetNode(n.Name).Annotations[groupsOf]; published {
				return errors.New(groups)
			}
			return n.Kernel().Matching(state).Equal(nil)
		})
	}
	if bridge := n1.Sh("ip -d link show cni0"); !strings.Contains(bridge, "mcast_router 1") {
		t.Errorf("the bridge is not as it was: %s", bridge)
	}
}

func checkPolicyOnGroups(t *testing.T, l *lab.Lab, sender *lab.Pod, members [][]*member) {
	t.Log("a pod that a policy selects neither hears groups nor is heard")
	l.API.CreateNamespace(shop, nil)
	l.API.Request("POST", lab.Policies(shop), `{"metadata": {"name": "closed"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]}}`, nil)
	for _, n := range l.Nodes {
		n.WaitStatus(`"policies":1,"watching":"local-pods"`)
	}
	var selected []*lab.APIPod
	for _, n := range l.Nodes[:2] {
		selected = append(selected, n.Schedule(withRole(shop, "on-"+n.Name)).Launch())
	}
	for i, group := range testGroups {
		deaf := []*member{join(selected[0].Host, group), join(selected[1].Host, group)}
		shout(selected[0].Host, group, "selected", 0)
		shout(selected[1].Host, group, "selected", 0)
		waitHeard(sender.Host, group, members[i]...)
		waitHeard(sender.Host, group, members[i]...)
		if heard := members[i][0].count("selected") + members[i][1].count("selected") + deaf[0].count("hello") + deaf[1].count("hello"); heard > 0 {
			t.Errorf("%d datagrams of %s have passed", heard, group)
		}
	}
}
