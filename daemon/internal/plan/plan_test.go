package plan

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	m.Run()
}

func prefixes(texts ...string) (out []netip.Prefix) {
	for _, text := range texts {
		out = append(out, netip.MustParsePrefix(text))
	}
	return out
}

// node returns the facts of node i, whose uplink has addrs. Nodes has only itself.
func node(i int, backend string, addrs ...string) Facts {
	cfg := config.Default()
	cfg.ClusterCIDRs = prefixes("10.0.0.0/8", "fd00:42::/32")
	name, option, _ := strings.Cut(backend, "+")
	cfg.Backend, cfg.VXLAN.DirectRouting = config.Backend(name), option == "direct"
	if option == "preferred" {
		cfg.WireGuard.Encryption = config.EncryptionPreferred
	}
	uplink := Link{Index: 2, Name: "eth0", MTU: 1500, Addresses: prefixes(addrs...)}
	self := &Node{
		Name: fmt.Sprintf("n%04d", i), Created: int64(i), Own: &Own{},
		PodCIDRs: prefixes(fmt.Sprintf("10.%d.%d.0/24", 42+i/256, i%256), fmt.Sprintf("fd00:42:%x::/64", i)),
	}
	for _, p := range uplink.Addresses {
		self.Internal = append(self.Internal, p.Addr())
	}
	return Facts{
		Config: &cfg, Name: self.Name, Nodes: []*Node{self}, Synced: true, Host: &Host{Links: []Link{uplink}},
		WireGuardKey: WireGuardKey{Public: fmt.Sprint("key", i)}, Ownership: Ownership{Owner: Ours, Unreleased: true},
	}
}

func self(f Facts) *Node { return FindNode(f.Nodes, f.Name) }

// among returns f with the others in place of its peers.
func among(f Facts, others ...*Node) Facts {
	own := self(f)
	f.Nodes = append(slices.DeleteFunc(slices.Clone(others), func(n *Node) bool { return n.Name == f.Name }), own)
	slices.SortFunc(f.Nodes, func(a, b *Node) int { return strings.Compare(a.Name, b.Name) })
	return f
}

type fataler interface{ Fatal(...any) }

func mustMake(t fataler, in Facts, others ...*Node) *Network {
	p := Make(among(in, others...))
	if p.Network == nil {
		t.Fatal(p.Withheld, p.Unplanned)
	}
	return p.Network
}

func overlap(a, b []netip.Prefix) bool {
	return slices.ContainsFunc(a, func(r netip.Prefix) bool { return slices.ContainsFunc(b, r.Overlaps) })
}

// published returns the Node as its peers see it.
func published(t fataler, in Facts, others ...*Node) *Node {
	n := *self(in)
	n.Offer = &mustMake(t, in, others...).Offer
	return &n
}

func pathsOf(p *Peer) (paths []Path) {
	for _, h := range p.Hops {
		paths = append(paths, h.Path)
	}
	return paths
}

var backends = []string{"vxlan", "vxlan+direct", "host-gw", "auto", "external", "wireguard+preferred", "wireguard"}

func TestPathOfEachPairOfBackends(t *testing.T) {
	// Rows and columns are in the order of backends: v, d, e, w, or - for none.
	for network, table := range map[string][]string{
		"192.168.1.2/24": {"vvdvev-", "vddvev-", "dddded-", "vvdvev-", "eeeeee-", "vvdveww", "-----ww"},
		"192.168.2.2/24": {"vv-vev-", "vv-vev-", "----e--", "vv-vev-", "eeeeee-", "vv-veww", "-----ww"},
	} {
		for i, ours := range backends {
			got := ""
			for _, theirs := range backends {
				f := node(1, ours, "192.168.1.1/24")
				f.Shaken = map[string]bool{"key2": true}
				peer := mustMake(t, f, published(t, node(2, theirs, network))).Peers[0]
				if len(peer.Hops) == 2 && peer.Problem == nil {
					got += string(peer.Hops[0].Path[0])
				} else if len(peer.Hops) == 0 && peer.Problem != nil {
					got += "-"
				}
			}
			if got != table[i] {
				t.Errorf("%s to peers at %s: %s, want %s", ours, network, got, table[i])
			}
		}
	}
}

func TestBothEndsChooseAlike(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := func(i int) Facts {
			var addrs []string
			net, families := rapid.IntRange(1, 2).Draw(t, "network"), rapid.IntRange(1, 3).Draw(t, "families")
			if families&1 != 0 {
				addrs = append(addrs, fmt.Sprintf("192.168.%d.%d/%d", net, i, rapid.SampledFrom([]int{16, 24, 32}).Draw(t, "bits")))
			}
			if families&2 != 0 {
				addrs = append(addrs, fmt.Sprintf("fd00:7:%d::%d/64", net, i))
			}
			in := node(i, rapid.SampledFrom(backends).Draw(t, "backend"), addrs...)
			in.Host.Links[0].MTU = rapid.SampledFrom([]int{1300, 1500, 9000}).Draw(t, "mtu")
			in.Host.Links[0].StrictRP = rapid.Bool().Draw(t, "strict")
			self(in).PodCIDRs = rapid.SampledFrom([][]netip.Prefix{self(in).PodCIDRs, self(in).PodCIDRs[:1], self(in).PodCIDRs[1:]}).Draw(t, "pods")
			return in
		}
		a, b := draw(1), draw(2)
		view := func(from, to Facts) (out []string) {
			p := mustMake(t, from, published(t, to, published(t, from)))
			for _, h := range p.Peers[0].Hops {
				if p.Offer.encrypted() && h.Path != WireGuard {
					t.Fatalf("encryption is required, but the path is %s", h.Path)
				}
				if h.Tunnel != "" && p.Tunnel(h.Tunnel).Name == "" {
					t.Fatalf("the plan lacks tunnel %s", h.Tunnel)
				}
				out = append(out, fmt.Sprint(h.CIDR.Addr().Is4(), h.Path, h.Tunnel, h.Probe, h.MTU))
			}
			return out
		}
		if there, back := view(a, b), view(b, a); !slices.Equal(there, back) {
			t.Fatalf("there: %v\nback: %v", there, back)
		}
	})
}

func TestClaimsAgreeWithComparingEveryPair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		in := node(0, "external", "192.168.1.1/24")
		self(in).PodCIDRs = self(in).PodCIDRs[:1]
		standing := []*Node{self(in)}
		var nodes []*Node
		for i := range rapid.IntRange(1, 12).Draw(t, "count") {
			addr := func(label string) netip.Addr {
				return netip.AddrFrom4([4]byte{10, 42, rapid.Byte().Draw(t, label) % 32, 129})
			}
			n := &Node{Name: fmt.Sprintf("p%02d", i), Created: int64(1 + i), Internal: []netip.Addr{addr("address")}}
			n.PodCIDRs = []netip.Prefix{netip.PrefixFrom(addr("range"), rapid.IntRange(20, 26).Draw(t, "bits")).Masked()}
			nodes = append(nodes, n)
			if !slices.ContainsFunc(standing, func(s *Node) bool {
				return overlap(s.PodCIDRs, n.PodCIDRs) || inet.Contains(s.PodCIDRs, n.Internal[0]) || inet.Contains(n.PodCIDRs, s.Internal[0])
			}) {
				standing = append(standing, n)
			}
		}
		for _, peer := range mustMake(t, in, nodes...).Peers {
			if stands := peer.Problem == nil; stands != slices.Contains(standing, peer.Node) {
				t.Fatalf("%s %v stands: %t (%v)", peer.Node.Name, peer.Node.PodCIDRs, stands, peer.Problem)
			}
		}
	})
}

func TestWhoseClaimStands(t *testing.T) {
	for name, weaken := range map[string]func(loser, winner *Node){
		"an annotation":   func(loser, _ *Node) { loser.PodCIDRs = nil },
		"departing":       func(loser, _ *Node) { loser.Deleting = true },
		"younger":         func(loser, winner *Node) { loser.Created = winner.Created + 1 },
		"not vouched for": func(loser, winner *Node) { loser.Created, loser.Offer.Flannel = winner.Created, true },
		"seen later":      func(loser, winner *Node) { loser.Created, loser.Arrival = winner.Created, 1 },
	} {
		loser, winner := published(t, node(2, "vxlan", "192.168.1.2/24")), published(t, node(3, "vxlan", "192.168.1.3/24"))
		winner.PodCIDRs = loser.PodCIDRs
		weaken(loser, winner)
		peers := mustMake(t, node(1, "vxlan", "192.168.1.1/24"), loser, winner).Peers
		if !strings.Contains(fmt.Sprint(peers[0].Problem), winner.Name) || len(peers[1].Hops) != 2 {
			t.Errorf("%s: %+v", name, peers)
		}
	}

	in, elder := node(5, "vxlan", "192.168.1.5/24"), published(t, node(2, "vxlan", "192.168.1.2/24"))
	elder.PodCIDRs = self(in).PodCIDRs
	if p := Make(among(in, elder)); !strings.Contains(fmt.Sprint(p.Withheld), elder.Name) || len(p.Network.Peers[0].Hops) > 0 {
		t.Errorf("against an older Node: conflict %q, hops %v", p.Withheld, p.Network.Peers[0].Hops)
	}
}

func TestOwnRangeThatCannotWork(t *testing.T) {
	for want, spoil := range map[string]func(*Facts){
		"--pod-cidr is":           func(in *Facts) { in.Config.Node.PodCIDRs = prefixes("10.9.0.0/24") },
		"outside the cluster":     func(in *Facts) { in.Config.ClusterCIDRs = prefixes("10.244.0.0/16") },
		"the node's own network":  func(in *Facts) { in.Host.Links[0].Addresses = prefixes("192.168.1.1/24", "10.42.1.7/16") },
		"IP family is turned off": func(in *Facts) { in.Config.Families = config.PerFamily{} },
	} {
		in := node(1, "vxlan", "192.168.1.1/24")
		spoil(&in)
		if err := Make(in).Fatal; !errors.Is(err, ErrMisconfigured) || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestMTU(t *testing.T) {
	for _, c := range []struct {
		backend, addr   string
		uplink, set, is int
	}{
		{"vxlan", "192.168.1.1/24", 1500, 0, 1450}, {"vxlan", "fd00:7::1/64", 1500, 0, 1430}, {"auto", "192.168.1.1/24", 9000, 0, 8950},
		{"host-gw", "192.168.1.1/24", 1500, 0, 1500}, {"wireguard", "192.168.1.1/24", 1500, 0, 1420},
		{"vxlan", "192.168.1.1/24", 1500, 1300, 1300}, {"vxlan", "192.168.1.1/24", 1280, 0, 1280},
	} {
		in := node(1, c.backend, c.addr)
		in.Host.Links[0].MTU, in.Config.MTU = c.uplink, c.set
		if p := mustMake(t, in); p.Pods.MTU != c.is || (p.MTUWarning != nil) != (c.uplink == 1280) {
			t.Errorf("%+v: MTU %d, warning %q", c, p.Pods.MTU, p.MTUWarning)
		}
	}
}

func TestProbedPeersAreBoundedAndMutual(t *testing.T) {
	const size = MaxProbed + 40
	var inputs []Facts
	var nodes []*Node
	for i := range size {
		inputs = append(inputs, node(i, "auto", fmt.Sprintf("192.168.%d.%d/16", i/200, 1+i%200)))
		nodes = append(nodes, published(t, inputs[i]))
	}
	probed := map[[2]string]bool{}
	for _, in := range inputs {
		for _, peer := range mustMake(t, in, nodes...).Peers {
			if peer.Hops[0].Probe {
				probed[[2]string{self(in).Name, peer.Node.Name}] = true
			}
		}
	}
	if len(probed) != size*MaxProbed {
		t.Errorf("%d pairs are probed, want %d", len(probed), size*MaxProbed)
	}
	for pair := range probed {
		if !probed[[2]string{pair[1], pair[0]}] {
			t.Fatalf("%s probes %s, which does not probe back", pair[0], pair[1])
		}
	}
}

func TestFlannelPeerInSeparateModeGetsASecondDevice(t *testing.T) {
	in := node(1, "wireguard", "192.168.1.1/24", "fd00:7::1/64")
	peer := published(t, node(2, "wireguard", "192.168.1.2/24", "fd00:7::2/64"))
	if p := mustMake(t, in, peer); len(p.Tunnels) != 1 || p.Peers[0].Hops[1].Endpoint != peer.Internal[0] {
		t.Errorf("between k3snet nodes: %+v, %+v", p.Tunnels, p.Peers[0].Hops)
	}
	peer.Offer.Flannel = true
	p := mustMake(t, in, peer)
	if h := p.Peers[0].Hops[1]; h.Endpoint != peer.Internal[1] || h.Port != 51821 || p.Tunnel(h.Tunnel).Port != 51821 {
		t.Errorf("with flannel: %+v, %+v", p.Tunnels, h)
	}
	if got := pathsOf(p.Peers[0]); !slices.Equal(got, []Path{WireGuard, WireGuard}) {
		t.Errorf("paths: %v", got)
	}
}

// Nodes of different versions derive these from a nodes file, each by itself.
func TestDerivedValuesNeverChange(t *testing.T) {
	ranges := prefixes("10.42.1.0/24", "fd00:42:0:1::/64")
	addr := netip.MustParseAddr("192.0.2.1")
	macs := []inet.MAC{derivedMAC(ranges, inet.IPv4), derivedMAC(ranges, inet.IPv6)}
	got := fmt.Sprint(macs, Metric(ranges[0]), StandIn(addr), " ", VXLANName(inet.IPv6, 1<<24-1))
	if want := "[62:15:5e:33:9b:6a 8e:e4:d9:ae:da:56] 828709 fe80::6b33:736e:c000:201 k3snet6.1677721"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestRulesDoNotGrowWithTheCluster(t *testing.T) {
	for _, backend := range backends {
		in := node(0, backend, "192.168.0.1/16", "fd00:7::1/64")
		var nodes []*Node
		for i := 1; i < 200; i++ {
			nodes = append(nodes, published(t, node(i, backend, fmt.Sprintf("192.168.1.%d/16", i), fmt.Sprintf("fd00:7::1:%x/64", i))))
		}
		small, large := mustMake(t, in), mustMake(t, in, nodes...)
		if last := large.Peers[198]; !reflect.DeepEqual(small.Rules, large.Rules) || len(last.Hops) != 2 {
			t.Errorf("%s: the rules differ, or the last peer has no hops: %+v", backend, last)
		}
	}
}

func TestEachNetworkRouteHasANameOfItsOwn(t *testing.T) {
	in := node(1, "external", "192.168.1.1/24", "fd00:7::1/64")
	a, twin := self(in), self(node(2, "external", "192.168.1.2/24", "fd00:7::2/64"))
	a.Name, twin.Name = "a", "a-ipv6"
	routes, _ := RouteTable(in.Config, []*Node{a, twin})
	var names []string
	for _, r := range routes {
		names = append(names, r.Name)
	}
	if got := strings.Join(names, " "); got != "a a-ipv6 a-ipv6-ipv6 a_ipv6" {
		t.Errorf("the names are %s", got)
	}
}
