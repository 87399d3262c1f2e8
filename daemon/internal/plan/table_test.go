package plan

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"k3snet.io/k3snet/internal/inet"
)

// drawNode takes its values from so few that Nodes collide in every way.
func drawNode(t *rapid.T, name string) *Node {
	small := func(label string, n int) int { return rapid.IntRange(0, n-1).Draw(t, label) }
	address := func(label string) netip.Addr {
		if small(label+" among the pods", 8) == 0 {
			return netip.AddrFrom4([4]byte{10, 42, byte(small(label, 12)), 9})
		}
		return netip.AddrFrom4([4]byte{192, 168, 1, byte(1 + small(label, 14))})
	}
	n := &Node{Name: name, Created: int64(small("created", 8)), Deleting: small("deleting", 9) == 0, Internal: []netip.Addr{address("address")}}
	bits := rapid.SampledFrom([]int{24, 24, 24, 24, 22, 25}).Draw(t, "bits")
	n.PodCIDRs = []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 42, byte(small("range", 12)), 0}), bits).Masked(),
		netip.MustParsePrefix(fmt.Sprintf("fd00:42:%x::/64", small("range6", 24))),
	}[:min(2, small("ranges", 6))]
	if small("silent", 8) == 0 {
		return n
	}
	offer := published(t, node(99, rapid.SampledFrom(backends).Draw(t, "backend"), "192.168.1.99/24", "fd00:7::99/64")).Offer
	offer.Local[inet.IPv4] = n.Internal[0]
	if small("elsewhere", 4) == 0 {
		offer.Local[inet.IPv4] = address("published")
	}
	offer.Local[inet.IPv6] = netip.MustParseAddr(fmt.Sprint("fd00:7::", 1+small("address6", 20)))
	if small("no IPv6", 3) == 0 {
		offer.Local[inet.IPv6] = netip.Addr{}
	}
	offer.Public, offer.PodCIDRs, offer.Flannel = offer.Local, n.PodCIDRs, small("flannel", 5) == 0
	offer.MACs[inet.IPv4], offer.WireGuardKey = inet.MAC{2, byte(small("mac", 10))}, fmt.Sprint("key", small("key", 10))
	n.Offer = offer
	return n
}

func TestPlannerAgreesWithAFreshPlan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := node(4, rapid.SampledFrom(backends).Draw(t, "own backend"), "192.168.1.4/24", "fd00:7::4/64")
		if f.Config.Backend != "wireguard" {
			f.Config.ClusterCIDRs = nil
		}
		var planner Planner
		host, others := f.Host, map[string]*Node{}
		someName := func(t *rapid.T) string { return fmt.Sprintf("n%04d", 2*rapid.IntRange(0, 7).Draw(t, "name")+1) }
		change := func(t *rapid.T) {
			name := someName(t)
			others[name] = drawNode(t, name)
		}
		t.Repeat(map[string]func(*rapid.T){
			"change": change,
			"change several": func(t *rapid.T) {
				for range 3 {
					change(t)
				}
			},
			"leave": func(t *rapid.T) { delete(others, someName(t)) },
			"probes": func(t *rapid.T) {
				f.Proven = map[netip.Prefix]bool{}
				for _, name := range slices.Sorted(maps.Keys(others)) {
					for _, r := range others[name].PodCIDRs {
						f.Proven[r] = rapid.Bool().Draw(t, "proven")
					}
				}
			},
			"handshakes": func(t *rapid.T) {
				f.Shaken = map[string]bool{}
				for _, key := range rapid.SliceOf(rapid.IntRange(0, 9)).Draw(t, "keys") {
					f.Shaken[fmt.Sprint("key", key)] = true
				}
			},
			"uplink": func(t *rapid.T) { f.Host = rapid.SampledFrom([]*Host{host, host, host, {}}).Draw(t, "host") },
			"routes": func(t *rapid.T) {
				routed := *host
				routed.ToNodes, routed.Unrouted = slices.Clip(host.ToNodes), map[netip.Addr]bool{}
				for range rapid.IntRange(1, 3).Draw(t, "routes") {
					to := drawNode(t, "").Internal[0]
					via := rapid.SampledFrom([]netip.Addr{{}, netip.MustParseAddr("192.168.1.254"), netip.MustParseAddr("10.42.11.1")}).Draw(t, "via")
					mtu := rapid.SampledFrom([]int{0, 1400}).Draw(t, "MTU")
					routed.ToNodes = append(routed.ToNodes, HostRoute{Dst: inet.Single(to), Gateway: via, Link: host.Links[0].Index, MTU: mtu})
					routed.Unrouted[drawNode(t, "").Internal[0]] = true
				}
				f.Host = &routed
			},
			"": func(t *rapid.T) {
				f = among(f, slices.Collect(maps.Values(others))...)
				kept, fresh := planner.Make(f), Make(f)
				if !reflect.DeepEqual(kept, fresh) {
					t.Fatalf("kept:  %s\nfresh: %s", dump(kept), dump(fresh))
				}
				f.Last = kept
				if again := planner.Make(f); again != kept {
					t.Fatalf("the same facts gave another plan:\n%s\n%s", dump(kept), dump(again))
				}
			},
		})
	})
}

func dump(p *Plan) string {
	text := fmt.Sprintf("%+v\n%+v", p, p.Network)
	if p.Network != nil {
		for _, peer := range p.Network.Peers {
			text += fmt.Sprintf("\n%s %+v", peer.Node.Name, *peer)
		}
	}
	return text
}

// cluster returns the facts of one of size nodes behind one NAT, and one more Node.
func cluster(t fataler, backend string, size int) (Facts, *Node) {
	var nodes []*Node
	for i := 1; i <= size; i++ {
		n := published(t, node(i, backend, fmt.Sprintf("192.168.%d.%d/16", i/200, 2+i%200)))
		n.External = []netip.Addr{netip.MustParseAddr("198.51.100.1")}
		nodes = append(nodes, n)
	}
	return among(node(0, backend, "192.168.0.1/16"), slices.Delete(slices.Clone(nodes), size/2, size/2+1)...), nodes[size/2]
}

func TestAJoinCostsOnlyThatPeer(t *testing.T) {
	for _, backend := range []string{"vxlan", "host-gw", "wireguard", "auto"} {
		allocations := map[int]float64{}
		for _, size := range []int{600, 3000} {
			without, joiner := cluster(t, backend, size)
			// A bad Node elsewhere must not make every change dear.
			twin := *without.Nodes[7]
			twin.Name = "twin"
			without = among(without, append(slices.Clone(without.Nodes), &twin)...)
			with := among(without, append(slices.Clone(without.Nodes), joiner)...)

			var planner Planner
			allocations[size] = testing.AllocsPerRun(3, func() {
				with.Last = planner.Make(without)
				without.Last = planner.Make(with)
			})
			var changed []string
			for _, is := range Changes(with.Last.Network, without.Last.Network) {
				changed = append(changed, is.Node.Name)
			}
			if !slices.Equal(changed, []string{joiner.Name}) {
				t.Errorf("%s, %d nodes: the join of %s changed %v", backend, size, joiner.Name, changed)
			}
		}
		if allocations[3000] > allocations[600]+10 {
			t.Errorf("%s: allocations by the number of nodes: %v", backend, allocations)
		}
	}
}

func TestRouteToOnePeerCostsOnlyThatPeer(t *testing.T) {
	f, _ := cluster(t, "vxlan", 100)
	var planner Planner
	var before *Network
	for i, n := range f.Nodes[1:4] {
		host := *f.Host
		host.ToNodes = append(slices.Clip(host.ToNodes), HostRoute{Dst: inet.Single(n.Internal[0]), Link: host.Links[0].Index, MTU: 1400})
		f.Host = &host
		f.Last = planner.Make(f)
		var changed []string
		for _, is := range Changes(before, f.Last.Network) {
			changed = append(changed, fmt.Sprint(is.Node.Name, " ", is.Hops[0].MTU))
		}
		if before = f.Last.Network; i > 0 && !slices.Equal(changed, []string{n.Name + " 1350"}) {
			t.Errorf("the route to %s changed %v", n.Name, changed)
		}
	}
}

func BenchmarkJoinAndLeave(b *testing.B) {
	without, joiner := cluster(b, "vxlan", 5000)
	with := among(without, append(slices.Clone(without.Nodes), joiner)...)
	var planner Planner
	without.Last = planner.Make(with)
	for b.Loop() {
		with.Last = planner.Make(without)
		without.Last = planner.Make(with)
	}
}

func BenchmarkFreshPlan(b *testing.B) {
	f, _ := cluster(b, "vxlan", 5000)
	for b.Loop() {
		Make(f)
	}
}

func TestKeyOnTrialBelongsToTheOlderNode(t *testing.T) {
	const backend = "wireguard+preferred"
	f := node(1, backend, "192.168.1.1/24")
	owner, copier := published(t, node(2, backend, "192.168.1.2/24")), published(t, node(3, backend, "192.168.1.3/24"))
	copier.Offer.WireGuardKey = owner.Offer.WireGuardKey
	for path, shaken := range map[Path]bool{VXLAN: false, WireGuard: true} {
		f.Shaken = map[string]bool{owner.Offer.WireGuardKey: shaken}
		peers := mustMake(t, f, owner, copier).Peers
		if got := peers[0]; got.Hops[0].Path != path || (len(got.Trials) == 0) != shaken {
			t.Errorf("with a handshake %t, the owner has %+v", shaken, got)
		}
		hasKey := func(h Hop) bool { return h.Key != "" }
		if got := peers[1]; got.Problem == nil || slices.ContainsFunc(slices.Concat(got.Hops, got.Trials), hasKey) {
			t.Errorf("with a handshake %t, the copier has %+v", shaken, got)
		}
	}
}
