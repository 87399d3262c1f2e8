package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A bridgeCase is a conflist for the reference plugin.
type bridgeCase struct {
	version, plugins string
	// works names the kinds of traffic that must pass: peer, gateway, outside and hairpin.
	works string
	// before prepares the node.
	before string
	// ips are what the two pods ask for, if anything.
	ips [2][]string
	// dns is what the IPAM says. It is not compared, since older versions of the reference drop it.
	dns string
}

var bridgeCases = map[string]bridgeCase{
	"kubenet": {version: "0.1.0", works: "peer gateway outside hairpin", plugins: `{
		"type": "bridge", "bridge": "cbr0", "mtu": 1460, "addIf": "eth0", "isGateway": true, "ipMasq": false, "hairpinMode": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.42.1.0/24"}], [{"subnet": "fd00:42:0:1::/64"}]],
			"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}`},
	"containerd": {version: "1.0.0", works: "peer gateway outside", plugins: `{
		"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "promiscMode": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}], [{"subnet": "fd00:88::/64"}]],
			"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}`},
	"cri-o": {version: "0.3.1", works: "peer gateway outside hairpin", plugins: `{
		"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "hairpinMode": true,
		"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
			"ranges": [[{"subnet": "10.85.0.0/16"}], [{"subnet": "1100:200::/24"}]]}}`},
	"podman": {version: "0.4.0", works: "peer gateway outside hairpin", ips: [2][]string{{"10.88.0.40"}}, plugins: `{
		"type": "bridge", "bridge": "cni-podman0", "isGateway": true, "ipMasq": true, "hairpinMode": true, "capabilities": {"ips": true},
		"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "ranges": [[{"subnet": "10.88.0.0/16", "gateway": "10.88.0.1"}]]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}, {"type": "firewall", "backend": ""}, {"type": "tuning"}`},
	"nerdctl": {version: "1.0.0", works: "peer gateway outside hairpin", plugins: `{
		"type": "bridge", "bridge": "nerdctl0", "isGateway": true, "ipMasq": true, "hairpinMode": true, "mtu": 0, "vlan": 0,
		"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "ranges": [[{"subnet": "10.4.0.0/24", "gateway": "10.4.0.1",
			"ipRange": "10.4.0.128/25", "rangeStart": "10.4.0.129", "rangeEnd": "10.4.0.255"}]]}}`},
	"layer 2": {version: "0.3.1", works: "peer", plugins: `{"type": "bridge", "bridge": "br1", "mtu": 9000, "macspoofchk": false, "ipam": {}}`},
	"the host's bridge": {version: "1.0.0", works: "peer gateway",
		before: "ip link add br0 up promisc on type bridge; ip addr add 10.7.0.254/24 dev br0; ip addr add 10.8.0.1/24 dev br0",
		plugins: `{"type": "bridge", "bridge": "br0",
			"ipam": {"type": "host-local", "subnet": "10.7.0.0/24", "rangeStart": "10.7.0.100", "gateway": "10.7.0.254"}}`},
	"no gateway": {version: "0.2.0", works: "peer", plugins: `{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.7.0.0/24"}}`},
	"static": {version: "1.0.0", works: "peer gateway outside", dns: `{"nameservers":["10.7.0.53"]}`,
		ips: [2][]string{{"10.7.0.5/24", "fd00:7::5/64"}, {"10.7.0.6/24", "fd00:7::6/64"}}, plugins: `{
		"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "ipMasq": true, "ipMasqBackend": "iptables", "capabilities": {"ips": true},
		"ipam": {"type": "static", "routes": [{"dst": "172.20.0.0/16", "gw": "10.7.0.9"}], "dns": {"nameservers": ["10.7.0.53"]}}}`},
	"forced": {version: "0.4.0", works: "peer gateway outside",
		before: "ip link add cni0 type bridge; ip addr add 10.9.0.1/24 dev cni0; ip addr add fd00:9::1/64 dev cni0 nodad",
		plugins: `{"type": "bridge", "isDefaultGateway": true, "forceAddress": true, "dns": {"domain": "example.org"},
			"ipam": {"type": "host-local", "subnet": "10.7.0.0/24", "routes": [{"dst": "10.0.0.0/8"}, {"dst": "0.0.0.0/0", "gw": "10.7.0.1"}]}}`},
	"sets of ranges": {version: "1.0.0", works: "peer gateway outside",
		dns:    `{"nameservers":["10.7.0.53"],"search":["a.example","b.example"],"options":["ndots:2"]}`,
		before: `printf '# ours\nnameserver 10.7.0.53\nsearch a.example b.example\noptions ndots:2\n' >/run/resolv.conf`,
		plugins: `{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "dataDir": "/run/leases",
			"resolvConf": "/run/resolv.conf", "ranges": [[{"subnet": "fd00:7::/64"}], [{"subnet": "fd00:8::/112", "gateway": "fd00:8::2"}], [
				{"subnet": "10.7.0.0/24", "rangeStart": "10.7.0.200", "rangeEnd": "10.7.0.200"},
				{"subnet": "10.7.0.0/24", "rangeStart": "10.7.0.1", "rangeEnd": "10.7.0.9"}]]}}`},
}

// bridgeNode has the reference plugins beside k3snet.
func bridgeNode(t *testing.T, o lab.Options) *pluginNode {
	t.Helper()
	o.Nodes = 1
	n := &pluginNode{Node: lab.New(t, o).Nodes[0], t: t}
	for _, name := range []string{"bridge", "host-local", "static", "dhcp", "portmap", "firewall", "tuning"} {
		n.InstallPlugin(lab.ReferencePlugin(t, name))
	}
	return n
}

// podOn returns a pod of the network "net" that is not yet added.
func (n *pluginNode) podOn(name, version, plugins string) *lab.Pod {
	n.t.Helper()
	p := n.NewPod(name)
	var err error
	p.Conf, err = libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": %q, "name": "net", "plugins": [%s]}`, version, plugins))
	n.Lab.Must(err)
	return p
}

func TestStandInEqualsTheBridgePlugin(t *testing.T) {
	t.Parallel()
	for name, c := range bridgeCases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := c.observe(t, "bridge")
			if diff := cmp.Diff(want, c.observe(t, "k3snet")); diff != "" {
				t.Errorf("the reference (-) and k3snet (+) differ:\n%s", diff)
			}
		})
	}
}

// madeUp matches what either plugin is free to choose.
var madeUp = regexp.MustCompile(`veth[0-9a-f]+|cni-[0-9a-f]{16}|"mac":"[^"]+"|^\d+: |@if\d+| nodad| tentative| linkdown`)

// observe makes two pods with one of the plugins, and describes all that it sees.
func (c bridgeCase) observe(t *testing.T, plugin string) (seen []string) {
	n := bridgeNode(t, lab.Options{Stack: lab.Dual, NoDaemon: true})
	n.Sh("%s\necho 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables", c.before)
	note := func(what string, text any) {
		for line := range strings.Lines(fmt.Sprint(text)) {
			seen = append(seen, what+": "+strings.Join(strings.Fields(madeUp.ReplaceAllString(line, "")), " "))
		}
	}
	var pods []*lab.Pod
	for i, name := range []string{"a", "b"} {
		p := n.podOn(name, c.version, strings.Replace(c.plugins, `"type": "bridge"`, `"type": "`+plugin+`"`, 1))
		if c.ips[i] != nil {
			p.Runtime.CapabilityArgs["ips"] = c.ips[i]
		}
		n.Lab.Must(p.Add())
		pods = append(pods, p)
		if c.dns != "" {
			if got := n.json(p.Result.DNS); plugin == "k3snet" && got != c.dns {
				t.Errorf("the result's dns is %s, want %s", got, c.dns)
			}
			p.Result.DNS = types.DNS{}
		}
		note(name+"'s result", n.json(p.Result))
		note(name, p.Sh("ip -o addr show dev eth0 scope global; ip -4 route; ip -6 route | grep -v ^fe80 || true"))
		note(name+"'s MTU", p.MTU())
	}
	port := n.Link(strings.TrimSpace(n.Sh("ip -o link show type veth | grep -o -m1 'veth[0-9a-f]\\{8,\\}'")))
	n.Must(func() error {
		br, err := netlink.LinkByIndex(port.Attrs().MasterIndex)
		if err != nil {
			return err
		}
		flags, err := netlink.LinkGetProtinfo(port)
		note("bridge", fmt.Sprint(br.Attrs().Name, " mtu ", br.Attrs().MTU, " promisc ", br.Attrs().Promisc, " hairpin ", flags.Hairpin))
		if named := pods[1].Result.Interfaces; len(named) > 0 {
			note("the result's MACs are right", fmt.Sprint(named[0].Mac == br.Attrs().HardwareAddr.String(),
				named[2].Mac == pods[1].Link("eth0").Attrs().HardwareAddr.String()))
		}
		return err
	})
	note("node", n.Sh("ip -o addr show scope global | cut -d: -f2- | sort"))
	note("forwarding", n.Sysctl("net/ipv4/ip_forward")+n.Sysctl("net/ipv6/conf/all/forwarding"))
	const leases = "find /var/lib/cni/networks /run/leases -name '*[.:]*' -type f 2>/dev/null | sort"
	note("leases", n.Sh(leases))
	note("traffic", strings.Join(c.traffic(n, pods[0], pods[1]), "\n"))

	for _, p := range pods {
		if plugin == "k3snet" && c.version >= "0.4.0" && !strings.Contains(c.plugins, "portmap") {
			n.Lab.Must(p.Check())
		}
		n.Lab.Must(p.Del())
	}
	note("leases after DEL", n.Sh(leases))
	if plugin == "k3snet" {
		n.wantNoStandIns()
	}
	return seen
}

func (n *pluginNode) wantNoStandIns() {
	n.t.Helper()
	if left := n.Snapshot().Matching(`veth[0-9a-f]{8}|(?i)k3snet-ipmasq|/run/k3snet/pods|networks/net/[0-9f]`); len(left) > 0 {
		n.t.Fatalf("left behind:\n%s", left)
	}
}

// traffic says for each kind, and each of a's addresses, whether it passes and with which source.
func (c bridgeCase) traffic(n *pluginNode, a, b *lab.Pod) (seen []string) {
	targets := map[string][]netip.Addr{}
	if len(a.Addrs) == 0 {
		a.Sh("ip addr add 10.7.0.1/24 dev eth0")
		b.Sh("ip addr add 10.7.0.2/24 dev eth0")
		targets["peer"] = []netip.Addr{netip.MustParseAddr("10.7.0.2")}
	}
	for i, prefix := range a.Addrs {
		f := lab.FamilyOf(prefix.Addr())
		gateway, _ := netip.AddrFromSlice(a.Result.IPs[i].Gateway)
		targets["peer"], targets["gateway"] = append(targets["peer"], b.Addrs[i].Addr()), append(targets["gateway"], gateway.Unmap())
		targets["outside"] = append(targets["outside"], n.Lab.Outside.IP(f))
		// With a way back, the outside can tell what is not masqueraded.
		n.Lab.Router.Sh("ip route add %s via %s", prefix.Masked(), n.IP(f))
	}
	if own := a.IP(lab.V4); own.IsValid() {
		targets["hairpin"] = []netip.Addr{netip.MustParseAddr("10.96.0.1")}
		n.NFT(`table ip service {
			chain in { type nat hook prerouting priority dstnat; ip daddr 10.96.0.1 dnat to %s; }
			chain out { type nat hook postrouting priority srcnat; ip saddr %[1]s ip daddr %[1]s masquerade; }
		}`, own)
	}
	for _, kind := range slices.Sorted(maps.Keys(targets)) {
		for _, to := range targets[kind] {
			if !strings.Contains(c.works, kind) {
				if a.PingWithin(to, 200*time.Millisecond) != nil {
					seen = append(seen, fmt.Sprintf("%s %s does not answer", kind, to))
					continue
				}
			}
			// The reference's IPv6 gateway takes a second or two.
			a.WaitReach(to)
			reply, err := a.TCP(to, lab.Port)
			n.Lab.Must(err)
			seen = append(seen, fmt.Sprintf("%s %s is %s and sees %s", kind, to, reply.Server, reply.Source))
		}
	}
	return seen
}
