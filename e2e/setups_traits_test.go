package e2e

import (
	"fmt"
	"maps"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A trait is one way in which a host can be out of the ordinary. Its scripts run
// once for each family, with the variables of shape.variables.
type trait struct {
	name  string
	apply func(*shape)
}

func together(steps ...func(*shape)) func(*shape) {
	return func(s *shape) {
		for _, step := range steps {
			step(s)
		}
	}
}

func onHost(script string) func(*shape) { return func(s *shape) { s.host = append(s.host, script) } }
func onRouter(script string) func(*shape) {
	return func(s *shape) { s.router = append(s.router, script) }
}
func hostRules(script string) func(*shape) {
	return func(s *shape) { s.rules = append(s.rules, script) }
}
func exemption(script string) func(*shape) {
	return together(hostRules(script), func(s *shape) { s.exempts = true })
}
func bothFlags(flags ...string) func(*shape) {
	return func(s *shape) { s.flags = append(s.flags, flags...) }
}
func ourFlags(flags ...string) func(*shape) {
	return func(s *shape) { s.ourFlags = append(s.ourFlags, flags...) }
}
func backendKeys(keys map[string]any) func(*shape) {
	return func(s *shape) { maps.Copy(s.flannel.Backend, keys) }
}
func denies(flows ...string) func(*shape) { return func(s *shape) { s.denied = flows } }
func secondNIC(address pair) func(*shape) { return func(s *shape) { s.secondNIC = address } }
func sysctls(settings string) func(*shape) {
	return onHost("for s in " + settings + "; do echo ${s#*=} >/proc/sys/net/${s%=*}; done")
}

// nftChain adds a base chain, such as "filter hook input priority 0", to a table of the host's.
func nftChain(name, kind, rules string) func(*shape) {
	return hostRules(fmt.Sprintf(`nft "table $IP host { chain %s { type %s; %s; }; }"`, name, kind, rules))
}

func uplink(gateway, address, spare pair) func(*shape) {
	return func(s *shape) { s.gateway, s.address, s.spare = gateway, address, spare }
}

func podRanges(network, podCIDR pair) func(*shape) {
	return func(s *shape) { s.network, s.podCIDR = network, podCIDR }
}

func linkMTU(mtu int) func(*shape) {
	return together(func(s *shape) { s.mtu = mtu }, onHost(fmt.Sprint("ip link set eth0 mtu ", mtu)))
}

var (
	private       = pair{"192.168.71.1#/24", "fd00:71::1#/64"}
	nodeIPPrivate = together(secondNIC(private), func(s *shape) { s.nodeIP = private })
)

const (
	addSpare    = "$ip addr replace $SPARE dev eth0 $NODAD"
	ownDefault  = "$ip route replace default via $GW dev eth0 onlink"
	allowBasics = `$iptables -A INPUT -i lo -j ACCEPT; $iptables -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		$iptables -A INPUT -p $(by icmp ipv6-icmp) -j ACCEPT; $iptables -A INPUT -p tcp --dport 7000 -j ACCEPT
		$iptables -A INPUT -p udp -m multiport --dports 8472,4789 -j ACCEPT
	`
	guarded = " -p tcp --dport 7001 -j DROP"
)

// traitGroups are applied in this order. A set-up has one trait of a group with
// the chance of percent. A change here changes what each seed means.
var traitGroups = []struct {
	name    string
	percent int
	traits  []trait
}{
	{"stack", 55, []trait{
		{"dual", func(s *shape) { s.stack = lab.Dual }},
		{"ipv6", func(s *shape) { s.stack = lab.IPv6 }},
	}},
	{"backend", 45, []trait{
		{"host-gw", backendKeys(hostGW)},
		{"direct-routing", backendKeys(directRouting)},
		{"port-4789", backendKeys(oddVXLAN)},
	}},
	{"start", 30, []trait{{"takeover", func(s *shape) { s.takeover = true }}}},
	{"iptables", 25, []trait{{"legacy", func(s *shape) { s.legacy = true }}}},
	{"rules", 35, []trait{
		{"added-later", func(s *shape) { s.late = true }},
		{"on-one-node", func(s *shape) { s.onlyFirst = true }},
	}},
	{"pods", 30, []trait{
		{"small-ranges", podRanges(pair{"10.42.0.0/16", "fd00:42::/104"}, pair{"10.42.#.64/28", "fd00:42::#00/120"})},
		{"large-ranges", podRanges(pair{"100.64.0.0/10", "2001:db8:4000::/40"}, pair{"100.7#.0.0/16", "2001:db8:400#::/48"})},
		{"network-holds-services", podRanges(pair{"10.32.0.0/11", "fd00:42::/31"}, pair{"10.42.#.0/24", "fd00:42:0:#::/64"})},
		{"network-holds-nodes", podRanges(pair{"192.168.0.0/16", "fd00::/16"}, pair{"192.168.#.0/24", "fd00:42:0:#::/64"})},
	}},
	{"uplink", 40, []trait{
		{"prefix-holds-pods", uplink(pair{"10.0.0.1/8", "fd00:42:1::1/32"}, pair{"10.0.0.1#/8", "fd00:42:1::1#/32"},
			pair{"10.0.0.10#", "fd00:42:1::10#"})},
		{"link-local", uplink(pair{"169.254.7.1/16", "2001:db8:7::1/64"}, pair{"169.254.7.1#/16", "2001:db8:7::1#/64"},
			pair{"169.254.7.10#", "2001:db8:7::10#"})},
		{"single-address", onHost("$ip addr flush dev eth0 scope global; $ip addr add $ADDR dev eth0 $NODAD; " + ownDefault)},
		{"peer-address", onHost("$ip addr flush dev eth0 scope global; $ip addr add $ADDR peer $GW dev eth0 $NODAD; " + ownDefault)},
		{"leased", onHost("$ip addr change $PREFIX dev eth0 $NODAD valid_lft 3600 preferred_lft 3600")},
		{"bridge", onHost(`[ -e /sys/class/net/eth0/bridge ] || {
				ip addr flush dev eth0; ip link set eth0 down; ip link set eth0 name port0
				ip link add eth0 up type bridge mcast_snooping 0; ip link set port0 up master eth0; }
			$ip addr add $PREFIX dev eth0 $NODAD; ` + ownDefault)},
	}},
	{"address", 30, []trait{
		{"second-in-subnet", onHost("$ip addr add $SPARE/$LEN dev eth0 $NODAD")},
		{"virtual", onHost(addSpare)},
		{"second-deprecated", onHost(addSpare + " preferred_lft 0")},
		{"also-on-lo", onHost("$ip addr add $ADDR dev lo")},
		{"also-on-a-bridge", onHost("ip link add also$V up mtu 1300 type bridge; $ip addr add $ADDR dev also$V $NODAD")},
		{"also-on-a-down-link", onHost("ip link add also$V type bridge; $ip addr add $PREFIX dev also$V $NODAD")},
		{"service-on-a-link", onHost("ip link add ipvs$V type bridge; $ip addr add $SERVICE dev ipvs$V $NODAD")},
	}},
	{"nic", 35, []trait{
		{"second", secondNIC(private)},
		{"second-is-named", together(secondNIC(private), bothFlags("--iface=eth1"))},
		{"second-has-node-ip", nodeIPPrivate},
		{"second-has-node-ip-and-is-named", together(nodeIPPrivate, bothFlags("--iface=eth1"))},
		{"second-is-alike-on-all", secondNIC(pair{"192.168.71.15/24", "fd00:71::15/64"})},
		{"second-has-spare-default", together(secondNIC(private), onHost("$ip route add default via $GW2 metric 2000"))},
		{"second-has-default", together(secondNIC(private), bothFlags("--iface=eth0"), onHost("$ip route replace default via $GW2"))},
		{"docker", onHost("ip link add docker$V up type bridge; $ip addr add $(by 172.17.0.1/16 fd00:17::1/64) dev docker$V $NODAD")},
		{"idle-bridge-holds-pods", onHost("ip link add idle$V up type bridge; $ip route add $NET dev idle$V")},
	}},
	{"mtu", 30, []trait{
		{"576", linkMTU(576)},
		{"1280", linkMTU(1280)},
		{"1360", linkMTU(1360)},
		{"9000", linkMTU(9000)},
		{"unequal", onHost("ip link set eth0 mtu $((1600 - 100 * N))")},
		{"narrow-way-out", onRouter("ip link set wan mtu 1300")},
		{"in-net-conf", func(s *shape) {
			if s.flannel.Backend["Type"] == "vxlan" {
				s.flannel.Backend["MTU"] = 1400
			}
		}},
	}},
	{"route", 40, []trait{
		{"no-default", together(bothFlags("--iface=eth0"), onHost(`$ip route del default
			for to in $(by '192.168.79.0/24 198.51.100.0/24' 'fd00:79::/64 2001:db8:100::/64'); do
				$ip route add $to via $GW dev eth0 onlink; done`))},
		{"default-in-a-table",
			together(bothFlags("--iface=eth0"), onHost(ownDefault+" table 100; $ip route del default; $ip rule add pref 40000 lookup 100"))},
		{"default-in-halves",
			onHost("for to in $(by '0.0.0.0/1 128.0.0.0/1' '::/1 8000::/1'); do $ip route add $to via $GW dev eth0 onlink; done")},
		{"default-with-source", onHost(addSpare + "; " + ownDefault + " src $SPARE")},
		{"default-with-mtu", onHost(ownDefault + " mtu 1400")},
		{"nexthop-object", onHost("$ip nexthop add id $V via $GW dev eth0 onlink; $ip route replace default nhid $V")},
		{"table-by-source", onHost(ownDefault + " table 100; $ip rule add pref 100 from $ADDR lookup 100")},
		{"table-by-mark", onHost("$ip route add blackhole default table 100; $ip rule add pref 100 fwmark 0x80000/0xff0000 lookup 100")},
		{"table-for-pod-egress", together(secondNIC(private), onHost(`$ip route add default via $GW2 table 100
			$ip rule add pref 99 lookup main suppress_prefixlength 0; $ip rule add pref 100 from $SUB lookup 100`))},
		{"main-without-default-first", onHost(ownDefault + ` table 100
			$ip rule add pref 99 lookup main suppress_prefixlength 0; $ip rule add pref 100 lookup 100`)},
		{"private-ranges-unreachable", onHost("$ip route add unreachable $(by 10.0.0.0/9 fd00:42::/33) metric 5")},
		{"network-blackholed", onHost("$ip route add blackhole $NET metric 5")},
		{"network-by-gateway", onHost("$ip route add $NET via $GW dev eth0 onlink metric 5")},
	}},
	{"sysctl", 40, []trait{
		{"strict-rp-filter", sysctls("ipv4/conf/all/rp_filter=1 ipv4/conf/default/rp_filter=1")},
		{"loose-rp-filter", sysctls("ipv4/conf/all/rp_filter=2 ipv4/conf/all/src_valid_mark=1")},
		{"strict-arp", sysctls("ipv4/conf/all/arp_ignore=2 ipv4/conf/all/arp_announce=2 ipv4/conf/all/arp_filter=1")},
		{"proxy-arp", sysctls("ipv4/conf/default/proxy_arp=1")},
		{"no-ping", sysctls("ipv4/icmp_echo_ignore_all=1 ipv6/icmp/echo_ignore_all=1")},
		{"no-pmtu-discovery", sysctls("ipv4/ip_no_pmtu_disc=1")},
		{"nonlocal-bind", sysctls("ipv4/ip_nonlocal_bind=1 ipv6/ip_nonlocal_bind=1")},
		{"no-ipv6-on-new-links", sysctls("ipv6/conf/default/disable_ipv6=1")},
		{"no-link-local-on-new-links", sysctls("ipv6/conf/default/addr_gen_mode=1")},
		{"ignore-linkdown", sysctls("ipv4/conf/all/ignore_routes_with_linkdown=1 ipv6/conf/all/ignore_routes_with_linkdown=1")},
		{"strict-conntrack", sysctls("netfilter/nf_conntrack_tcp_loose=0")},
		{"forwarding-on-first", sysctls("ipv4/ip_forward=1 ipv6/conf/all/forwarding=1")},
	}},
	{"forward", 45, []trait{
		{"policy-drop", hostRules("$iptables -P FORWARD DROP")},
		{"port-dropped-first", hostRules("$iptables -I FORWARD" + guarded)},
		{"port-dropped-last", hostRules("$iptables -A FORWARD" + guarded)},
		{"port-dropped-in-a-chain",
			hostRules("$iptables -N USER; $iptables -A USER" + guarded + "; $iptables -I FORWARD -j USER -m comment --comment user")},
		{"port-dropped-in-mangle", hostRules("$iptables -t mangle -A FORWARD" + guarded)},
		{"port-dropped-in-legacy", hostRules("$iptables-legacy -A FORWARD" + guarded)},
		{"port-dropped-in-nftables", nftChain("forward", "filter hook forward priority 10", "tcp dport 7001 drop")},
		{"all-dropped-first", together(hostRules("$iptables -I FORWARD -j DROP"), denies("pod to far pod", "egress"))},
		{"all-rejected-last", together(hostRules("$iptables -A FORWARD -j REJECT"), denies("pod to far pod", "egress"))},
		{"pods-accepted-and-rest-rejected", hostRules(`$iptables -A FORWARD -s $NET -j ACCEPT; $iptables -A FORWARD -d $NET -j ACCEPT
			$iptables -A FORWARD -j REJECT`)},
		{"one-port-accepted-and-rest-rejected", hostRules(`$iptables -A FORWARD -p tcp --dport 7000 -j ACCEPT
			$iptables -A FORWARD -p $(by icmp ipv6-icmp) -j ACCEPT; $iptables -A FORWARD -j REJECT`)},
		{"port-dropped-on-flannels-link", hostRules("$iptables -I FORWARD -i flannel+" + guarded)},
		{"inbound-dropped",
			together(hostRules("$iptables -I FORWARD -s $(by 198.51.100.0/24 2001:db8:100::/64) -m conntrack --ctstate NEW -j DROP"),
				denies("outside to pod, routed"))},
		{"nftables-allows-network", nftChain("forward", "filter hook forward priority 0",
			"policy drop; tcp dport 7001 drop; $IP saddr $NET accept; $IP daddr $NET accept; meta l4proto ipv6-icmp accept")},
		{"nftables-allows-flannels-links", nftChain("forward", "filter hook forward priority 0",
			"policy drop; ct state established,related accept; iifname { cni0, eth0, eth1 } accept; iifname flannel* accept")},
	}},
	{"input", 35, []trait{
		{"policy-drop", hostRules(allowBasics + "$iptables -P INPUT DROP")},
		{"rejected-last", hostRules(allowBasics + "$iptables -A INPUT -j REJECT")},
		{"invalid-dropped", hostRules("$iptables -I INPUT -m conntrack --ctstate INVALID -j DROP")},
		{"tunnel-allowed-if-new", hostRules(`$iptables -A INPUT -p udp -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT
			$iptables -A INPUT -p udp -j DROP`)},
		{"nftables-policy-drop", nftChain("input", "filter hook input priority 0", "policy drop; iif lo accept; "+
			"ct state established,related accept; meta l4proto ipv6-icmp accept; tcp dport 7000 accept; udp dport { 8472, 4789 } accept")},
		{"nftables-tunnel-allowed-if-new",
			nftChain("input", "filter hook input priority 0", "ct state new,established accept; meta l4proto udp drop")},
		{"flannels-link-allowed", hostRules(`$iptables -A INPUT -i flannel+ -j ACCEPT; $iptables -A INPUT -i cni0 -j ACCEPT
			$iptables -A INPUT -i lo -j ACCEPT; $iptables -A INPUT -i eth+ -j ACCEPT; $iptables -P INPUT DROP`)},
		{"output-port-dropped", hostRules("$iptables -A OUTPUT" + guarded)},
		{"output-allowed-if-new", hostRules(`$iptables -A OUTPUT -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT
			$iptables -A OUTPUT -p udp -j DROP`)},
	}},
	{"nat", 40, []trait{
		{"partner-exempt", exemption("$iptables -t nat -I POSTROUTING -s $NET -d $PARTNER -j ACCEPT")},
		{"partner-exempt-last", exemption("$iptables -t nat -A POSTROUTING -s $NET -d $PARTNER -j RETURN")},
		{"partner-snat", together(onHost(addSpare), hostRules("$iptables -t nat -I POSTROUTING -d $PARTNER -j SNAT --to-source $SPARE"))},
		{"partner-snat-early-in-nftables",
			together(onHost(addSpare), nftChain("out", "nat hook postrouting priority 90", "$IP daddr $PARTNER snat to $SPARE"))},
		{"partner-snat-late-in-nftables",
			together(onHost(addSpare), nftChain("out", "nat hook postrouting priority 110", "$IP daddr $PARTNER snat to $SPARE"))},
		{"partner-redirected", hostRules("$iptables -t nat -I PREROUTING -d $PARTNER -p tcp -j REDIRECT --to-ports 7000")},
		{"all-masqueraded", hostRules("$iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE")},
		{"all-masqueraded-late-in-nftables", nftChain("out", "nat hook postrouting priority 110", "oifname eth0 masquerade")},
		{"host-port-taken", hostRules("$iptables -t nat -I PREROUTING -p tcp --dport 8080 -j REDIRECT --to-ports 7000")},
		{"host-port-exempt",
			together(hostRules("$iptables -t nat -I PREROUTING -i eth0 -p tcp --dport 8080 -j ACCEPT"), denies("outside to host port"))},
	}},
	{"mangle", 25, []trait{
		{"mss-clamped", hostRules("$iptables -t mangle -A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu")},
		{"marks-overwritten",
			hostRules("$iptables -t mangle -A PREROUTING -j MARK --set-mark 0x10; $iptables -t mangle -A FORWARD -j CONNMARK --set-mark 0x10")},
		{"tunnel-untracked", hostRules("for c in PREROUTING OUTPUT; do $iptables -t raw -A $c -p udp --dport 8472 -j CT --notrack; done")},
		{"port-dropped-in-raw", hostRules("$iptables -t raw -A PREROUTING" + guarded)},
		{"port-dropped-after-routing", hostRules("$iptables -t mangle -A POSTROUTING" + guarded)},
		{"reverse-path-checked", hostRules("$iptables -t raw -A PREROUTING -p tcp -m rpfilter --invert -j DROP")},
	}},
	{"option", 30, []trait{
		{"iface-by-name", bothFlags("--iface=eth0")},
		{"iface-by-address", bothFlags("--iface=$ADDR")},
		{"iface-missing-first", bothFlags("--iface=eth7", "--iface=eth0")},
		{"nftables", func(s *shape) { s.flannel.NFTables = true }},
		{"no-forward-rules", bothFlags("--iptables-forward-rules=false")},
	}},
	{"k3snet", 30, []trait{
		{"iptables-mode", func(s *shape) {
			if !s.flannel.NFTables {
				ourFlags("--firewall-mode=iptables")(s)
			}
		}},
		{"no-cluster-cidr", func(s *shape) { s.withoutNetwork = true }},
	}},
	// These two follow the takeover check's advice.
	{"routed", 0, []trait{{"accepted", ourFlags("--accept-routed")}}},
	{"accept", 0, []trait{{"off", ourFlags("--iptables-forward-rules=false")}}},
}
