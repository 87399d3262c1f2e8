package compile

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

var (
	everything = spec.Scope{Local: true, AllPods: true, Nodes: true}
	namespaces = []string{"a", "b", "c"}
	numbers16  = []uint16{0, 1, 80, 255, 256, 400, 1024, 40000, 65535}
	ownCIDRs   = []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24"), netip.MustParsePrefix("fd42:1::/64")}
	locals     = addrs("10.42.1.2", "10.42.1.3", "fd42:1::2")
	remotes    = addrs("10.42.2.2", "10.42.2.3", "10.42.2.255", "fd42:2::2", "10.99.0.2")
	others     = addrs("10.42.1.1", "10.42.2.0", "10.42.2.1", "192.0.2.1", "192.0.2.2", "0.0.0.0", "255.255.255.255", "::", "fd42:2::", "2001:db8::1")
	anyone     = slices.Concat(locals, remotes, others)
)

func addrs(texts ...string) (list []netip.Addr) {
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

type dice struct{ *rand.Rand }

func pick[T any](d dice, list ...T) T { return list[d.IntN(len(list))] }

func several[T any](d dice, most int, one func() T) (list []T) {
	for range d.IntN(most + 1) {
		list = append(list, one())
	}
	return list
}

func (d dice) labels() spec.Labels {
	return pick(d, spec.Labels{}, spec.Labels{"k": "x"}, spec.Labels{"k": "y"}, spec.Labels{"k": "x", "l": "x"})
}

func (d dice) selector() spec.Selector {
	return several(d, 1, func() spec.Requirement {
		return spec.Requirement{Key: pick(d, "k", "l"), Values: pick(d, nil, []string{"x"}), Not: d.IntN(3) == 0}
	})
}

func (d dice) pods() *spec.Pods {
	if d.IntN(3) == 0 {
		return &spec.Pods{Namespace: pick(d, namespaces...), Pods: d.selector()}
	}
	return &spec.Pods{Namespaces: d.selector(), Pods: d.selector()}
}

func (d dice) peer() spec.Peer {
	prefix := func() netip.Prefix {
		a := pick(d, anyone...)
		return netip.PrefixFrom(a, max(0, a.BitLen()-pick(d, 0, 1, 8, 16, 128))).Masked()
	}
	return pick(d, spec.Peer{Pods: d.pods()}, spec.Peer{Pods: d.pods()}, spec.Peer{Nodes: new(d.selector())},
		spec.Peer{Block: &spec.Block{Prefix: prefix(), Except: several(d, 1, prefix)}})
}

func (d dice) port() spec.Port {
	a, b := pick(d, numbers16...), pick(d, numbers16...)
	return pick(d, spec.Port{Protocol: pick(d, verdict.Protocols[:]...), First: min(a, b), Last: max(a, b)},
		spec.Port{Protocol: spec.TCP, First: a, Last: a}, spec.Port{Protocol: pick(d, 0, spec.TCP), Name: pick(d, "web", "dns")})
}

func (d dice) policy() *spec.Policy {
	p := &spec.Policy{Tier: pick(d, spec.Admin, spec.Namespaced, spec.Namespaced, spec.Baseline), Subject: *d.pods()}
	if p.Tier == spec.Namespaced {
		p.Subject = spec.Pods{Namespace: pick(d, namespaces...), Pods: d.selector()}
	}
	for direction := range p.Rules {
		if p.Isolates[direction] = p.Tier == spec.Namespaced && d.IntN(3) > 0; p.Tier == spec.Namespaced && !p.Isolates[direction] {
			continue
		}
		p.Rules[direction] = several(d, 3, func() spec.Rule {
			r := spec.Rule{Peers: several(d, 2, d.peer), Ports: several(d, 2, d.port)}
			if r.AllPeers, r.AllPorts = len(r.Peers) == 0, len(r.Ports) == 0; p.Tier != spec.Namespaced {
				r.Action = pick(d, spec.Accept, spec.Deny, spec.Pass)
			}
			return r
		})
	}
	return p
}

func (d dice) identity() *spec.Identity {
	return &spec.Identity{Namespace: pick(d, namespaces...), Labels: d.labels(), Ports: several(d, 2, func() spec.NamedPort {
		return spec.NamedPort{Name: pick(d, "web", "dns"), Protocol: pick(d, spec.TCP, spec.UDP), Number: pick(d, numbers16[1:]...)}
	})}
}

func (d dice) world() *verdict.World {
	w := &verdict.World{Namespaces: map[string]spec.Labels{"a": d.labels(), "b": d.labels()}, Nodes: map[netip.Addr]spec.Labels{}}
	if d.IntN(4) > 0 {
		w.Namespaces["c"] = d.labels()
	}
	for i, cidr := range []string{"10.42.1.0/24", "10.42.2.0/24", "fd42:1::/64", "fd42:2::/64"} {
		if node := others[3+i%2]; i%2 == 0 || d.IntN(4) > 0 {
			w.Ranges, w.Nodes[node] = append(w.Ranges, verdict.Range{Prefix: netip.MustParsePrefix(cidr), Node: []netip.Addr{node}}), d.labels()
		}
	}
	return w
}

// story is a cluster that changes, with maps that hold only what Changes has said.
type story struct {
	dice
	c    *Compiler
	in   Input
	pods []*spec.Pod
	made int64
	maps map[Entry]uint32
}

func (s *story) step() {
	in := s.in
	switch s.IntN(6) {
	case 0:
		in.Policies = append(slices.Clone(in.Policies[min(s.IntN(2), len(in.Policies)):]), s.policy())
		slices.SortStableFunc(in.Policies, func(a, b *spec.Policy) int { return int(a.Tier) - int(b.Tier) })
	case 1:
		in.World = s.world()
	case 2:
		in.Local = maps.Clone(in.Local)
		delete(in.Local, pick(s.dice, locals...))
		in.Local[pick(s.dice, locals...)] = &spec.LocalPod{Pod: spec.Pod{Identity: s.identity()}}
		in.Expected = several(s.dice, 1, func() *spec.LocalPod { return &spec.LocalPod{Pod: spec.Pod{Identity: s.identity()}} })
	default:
		var change spec.PodChange
		if len(s.pods) > 0 && s.IntN(3) > 0 {
			i := s.IntN(len(s.pods))
			change.Old, s.pods = s.pods[i], slices.Delete(slices.Clone(s.pods), i, i+1)
		}
		if s.IntN(4) > 0 {
			s.made++
			change.New = &spec.Pod{Identity: s.identity(), Created: s.made, Addrs: []netip.Addr{pick(s.dice, append(remotes, locals[0])...)}}
			if len(s.pods) > 0 && s.IntN(2) == 0 {
				change.New.Identity = s.pods[0].Identity
			}
			s.pods = append(s.pods, change.New)
		}
		s.c.ChangePods([]spec.PodChange{change})
		return
	}
	s.in = in
	s.c.Set(in, everything, false)
}

func (s *story) write(t *testing.T) (narrowed bool) {
	added, removed, narrowed := s.c.Changes()
	for _, e := range removed {
		value := e.Value
		if e.Value = 0; s.maps[e] != value {
			t.Fatalf("%+v is removed, but is not there", e)
		}
		delete(s.maps, e)
	}
	for _, e := range added {
		value := e.Value
		if e.Value = 0; s.maps[e] != 0 {
			t.Fatalf("%+v is added twice", e)
		}
		s.maps[e] = value
	}
	return narrowed
}

// lookUp does what the rules do.
func (s *story) lookUp(own netip.Addr, d spec.Direction, peer netip.Addr, port verdict.Port) bool {
	first := func(keys ...Entry) uint32 {
		for _, key := range keys {
			if value := s.maps[key]; value != 0 {
				return value
			}
		}
		return 0
	}
	if local, _ := s.c.Local(own); local.Free {
		return true
	}
	class := s.maps[Entry{Map: Pods, Addr: peer}]
	if local, judged := s.c.Local(peer); judged {
		class = local.Class
	}
	for _, e := range netEntries(s.c.segments) {
		if key := (Entry{Map: Nets, Addr: e.Addr, Last: e.Last}); class == 0 && !peer.Less(e.Addr) && !e.Last.Less(peer) {
			class = s.maps[key]
		}
	}
	table := first(Entry{Map: Rows, Direction: d, Addr: own, Number: class}, Entry{Map: Rest, Direction: d, Addr: own})
	return class != 0 && (table == Allow || Allow == first(
		Entry{Map: Port, Number: table, Protocol: port.Protocol, Port: port.Number},
		Entry{Map: Block, Number: table, Protocol: port.Protocol, Port: port.Number & BlockMask},
		Entry{Map: Protocol, Number: table, Protocol: port.Protocol}, Entry{Map: Otherwise, Number: table}))
}

func (s *story) endpoint(a netip.Addr) verdict.Endpoint {
	var identity *spec.Identity
	for _, pod := range s.pods {
		if pod.Addrs[0] == a && !slices.Contains(locals, a) {
			identity = pod.Identity
		}
	}
	if pod := s.in.Local[a]; pod != nil {
		identity = pod.Identity
	}
	return s.in.World.Endpoint(a, identity)
}

type trial struct {
	own, peer netip.Addr
	d         spec.Direction
	port      verdict.Port
}

func (s *story) explain(x trial) verdict.Explanation {
	client, server := s.endpoint(x.peer), s.endpoint(x.own)
	if x.d == spec.Egress {
		client, server = server, client
	}
	return verdict.Explain(s.in.Policies, x.d, client, server, x.port)
}

func TestTheMapsSayWhatThePoliciesDo(t *testing.T) {
	verdicts := map[bool]int{}
	for seed := range uint64(60) {
		s := &story{dice: dice{rand.New(rand.NewPCG(seed, 0))}, c: New(), maps: map[Entry]uint32{}}
		s.in = Input{World: s.world(), PodCIDRs: ownCIDRs, Local: map[netip.Addr]*spec.LocalPod{}}
		s.c.Set(s.in, everything, false)
		var wereAllowed []trial
		for step := range 40 {
			for range 1 + s.IntN(3) {
				s.step()
			}
			narrowed := s.write(t)
			for _, x := range wereAllowed {
				if !narrowed && !s.explain(x).Allowed {
					t.Fatalf("seed %d, step %d: %+v has lost its permission unnoticed", seed, step, x)
				}
			}
			wereAllowed = nil
			for range 150 {
				x := trial{own: pick(s.dice, locals...), peer: pick(s.dice, anyone...), d: pick(s.dice, spec.Ingress, spec.Egress)}
				if x.port.Protocol = pick(s.dice, spec.TCP, spec.TCP, spec.UDP, spec.SCTP, 1); x.port.Protocol != 1 {
					x.port.Number = pick(s.dice, numbers16...) + uint16(s.IntN(3)-1)
				}
				if _, judged := s.c.Local(x.own); !judged || x.own.Is4() != x.peer.Is4() {
					continue
				}
				want := s.explain(x)
				inMaps, forCutting := s.lookUp(x.own, x.d, x.peer, x.port), s.c.Allows(x.own, x.d, x.peer, x.port)
				if inMaps != want.Allowed || forCutting != want.Allowed {
					t.Fatalf("seed %d, step %d: %+v: the maps say %t, Allows %t, and the policies %+v", seed, step, x, inMaps, forCutting, want)
				}
				if verdicts[inMaps]++; inMaps {
					wereAllowed = append(wereAllowed, x)
				}
			}
		}
		s.checkRestart(t, seed)
	}
	if verdicts[true] < 5000 || verdicts[false] < 5000 {
		t.Errorf("the trials are one-sided: %v", verdicts)
	}
}

// checkRestart holds the story's maps against those of a compiler that has seen only its end.
func (s *story) checkRestart(t *testing.T, seed uint64) {
	s.c.Set(s.in, everything, false)
	s.write(t)
	fresh := &story{c: New(), maps: map[Entry]uint32{}}
	for _, pod := range s.pods {
		fresh.c.ChangePods([]spec.PodChange{{New: pod}})
	}
	fresh.c.Set(s.in, everything, false)
	fresh.write(t)
	if !maps.Equal(s.maps, fresh.maps) || len(s.maps) != len(slices.Collect(s.c.Entries)) {
		t.Fatalf("seed %d: a restart would change the maps: %d entries, then %d", seed, len(s.maps), len(fresh.maps))
	}
	if len(s.c.numbers) > len(s.c.classes)+len(s.c.tables) || len(s.c.classes) != len(fresh.c.classes) || len(s.c.profiles) != len(fresh.c.profiles) {
		t.Fatalf("seed %d: the compiler keeps what has gone", seed)
	}
}

func TestOnlyWhatIsNeededIsWatched(t *testing.T) {
	world := &verdict.World{Namespaces: map[string]spec.Labels{"own": {}}}
	for i := range 12 {
		world.Namespaces[fmt.Sprint("n", i)] = spec.Labels{"any": "", fmt.Sprint("sixth", i%6): ""}
	}
	selected := func(key string) []spec.Peer {
		return []spec.Peer{{Pods: &spec.Pods{Namespaces: spec.Selector{{Key: key}}}}}
	}
	named := []spec.Port{{Protocol: spec.TCP, Name: "web"}}
	for name, c := range map[string]struct {
		rule spec.Rule
		want spec.Scope
	}{
		"a block":             {spec.Rule{Peers: []spec.Peer{{Block: &spec.Block{Prefix: ownCIDRs[0]}}}}, spec.Scope{}},
		"all pods":            {spec.Rule{Action: spec.Deny, Peers: []spec.Peer{{Pods: &spec.Pods{}}}}, spec.Scope{}},
		"its own namespace":   {spec.Rule{Peers: []spec.Peer{{Pods: &spec.Pods{Namespace: "own"}}}}, spec.Scope{PodsOf: []string{"own"}}},
		"two namespaces":      {spec.Rule{Peers: selected("sixth1"), Ports: named}, spec.Scope{PodsOf: []string{"n1", "n7"}}},
		"many namespaces":     {spec.Rule{Peers: selected("any")}, spec.Scope{AllPods: true}},
		"a denial":            {spec.Rule{Action: spec.Deny, Peers: selected("sixth1")}, spec.Scope{AllPods: true}},
		"anyone's named port": {spec.Rule{AllPeers: true, Ports: named}, spec.Scope{AllPods: true}},
		"nodes":               {spec.Rule{Peers: []spec.Peer{{Nodes: &spec.Selector{}}}}, spec.Scope{Nodes: true}},
	} {
		// The second policy selects no pod of this node.
		in := Input{World: world, Expected: []*spec.LocalPod{{Pod: spec.Pod{Identity: &spec.Identity{Namespace: "own"}}}}, Policies: []*spec.Policy{
			{Rules: [2][]spec.Rule{spec.Egress: {c.rule}}},
			{Subject: spec.Pods{Namespace: "n0"}, Rules: [2][]spec.Rule{{{Peers: selected("any")}}}},
		}}
		c.want.Local = true
		compiler := New()
		need := compiler.Set(in, spec.Scope{Local: true}, false)
		taken := compiler.Input().Policies != nil
		if diff := cmp.Diff(c.want, need); diff != "" || taken != (spec.Scope{Local: true}).Covers(c.want) {
			t.Errorf("%s: taken %t; %s", name, taken, diff)
		}
	}
}

func TestARemotePodCostsOneEntry(t *testing.T) {
	friends := []spec.Peer{{Pods: &spec.Pods{Pods: spec.Selector{{Key: "friend"}}}}}
	c := New()
	c.Set(Input{
		World: &verdict.World{Namespaces: map[string]spec.Labels{"": {}}}, PodCIDRs: ownCIDRs,
		Local:    map[netip.Addr]*spec.LocalPod{locals[0]: {Pod: spec.Pod{Identity: &spec.Identity{}}}},
		Policies: []*spec.Policy{{Tier: spec.Namespaced, Isolates: [2]bool{true}, Rules: [2][]spec.Rule{{{Peers: friends, AllPorts: true}}}}},
	}, everything, false)
	add := func(a netip.Addr, label string) *spec.Pod {
		pod := &spec.Pod{Identity: &spec.Identity{Labels: spec.Labels{label: ""}}, Addrs: []netip.Addr{a}}
		c.ChangePods([]spec.PodChange{{New: pod}})
		return pod
	}
	expect := func(what string, wantAdded, wantRemoved int, wantNarrowed bool) {
		t.Helper()
		rebuilds := c.stale
		if added, removed, narrowed := c.Changes(); len(added) != wantAdded || len(removed) != wantRemoved || narrowed != wantNarrowed || rebuilds {
			t.Errorf("%s: added %v, removed %v, narrowed %t, rebuilt %t", what, added, removed, narrowed, rebuilds)
		}
	}
	add(remotes[0], "friend")
	c.Changes()
	friend := add(remotes[1], "friend")
	expect("a friend comes", 1, 0, false)
	add(remotes[2], "stranger")
	expect("a stranger comes", 0, 0, false)
	c.ChangePods([]spec.PodChange{{Old: friend}})
	expect("the friend goes", 0, 1, true)
}
