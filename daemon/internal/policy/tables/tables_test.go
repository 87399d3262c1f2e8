package tables

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/pods/fence"
)

var (
	podCIDRs       = []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24"), netip.MustParsePrefix("fd42:1::/64")}
	own4, own6     = netip.MustParseAddr("10.42.1.2"), netip.MustParseAddr("fd42:1::2")
	friend4        = netip.MustParseAddr("10.42.2.2")
	inside, beside = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.129")
)

// example has a pod that takes 1000-1300/tcp from one pod, and all from a block with a hole.
func example() (*compile.Compiler, fence.Content) {
	friend := &spec.Pods{Pods: spec.Selector{{Key: "friend"}}}
	block := &spec.Block{Prefix: netip.MustParsePrefix("192.0.2.0/24"), Except: []netip.Prefix{netip.MustParsePrefix("192.0.2.128/25")}}
	policy := &spec.Policy{Tier: spec.Namespaced, Subject: spec.Pods{Namespace: "a"}, Isolates: [2]bool{spec.Ingress: true}}
	policy.Rules[spec.Ingress] = []spec.Rule{
		{Peers: []spec.Peer{{Pods: friend}}, Ports: []spec.Port{{Protocol: spec.TCP, First: 1000, Last: 1300}}},
		{Peers: []spec.Peer{{Block: block}}, AllPorts: true},
	}
	pod := &spec.LocalPod{Pod: spec.Pod{Identity: &spec.Identity{Namespace: "a"}}}
	c := compile.New()
	c.ChangePods([]spec.PodChange{{New: &spec.Pod{Identity: &spec.Identity{Namespace: "a", Labels: spec.Labels{"friend": ""}}, Addrs: []netip.Addr{friend4}}}})
	c.Set(compile.Input{
		Policies: []*spec.Policy{policy}, World: &verdict.World{Namespaces: map[string]spec.Labels{"a": {}}}, PodCIDRs: podCIDRs,
		Local: map[netip.Addr]*spec.LocalPod{own4: pod, own6: pod},
	}, spec.Scope{Local: true, AllPods: true}, false)
	c.Changes()
	want := Encode(c.Entries)
	for _, a := range []netip.Addr{own4, own6} {
		local, _ := c.Local(a)
		AddJudged(want, a, local.Class)
	}
	fence.Port{Veth: "veth1", MACs: []inet.MAC{{2, 0, 0, 0, 0, 1}}, Addresses: []netip.Addr{own4, own6}}.AddTo(want)
	return c, want
}

func sync(t *testing.T, w Writer, want fence.Content) bool {
	t.Helper()
	have, err := w.ReadShared()
	kerneltest.Must(t, err)
	changed, err := w.Sync(have, want)
	kerneltest.Must(t, err)
	return changed
}

func TestTheKernelGivesTheTablesBack(t *testing.T) {
	kerneltest.Isolate(t)
	var conn nft.Conn
	defer conn.Close()
	_, want := example()
	for _, shape := range []Shape{{Audit: true}, {Silent: true}, {Multicast: true}, {}} {
		shape.Bridge, shape.PodCIDRs = "cni0", podCIDRs
		if support := Try(&conn, shape); support != (Support{}) {
			t.Fatal(support)
		}
		w := Writer{Conn: &conn, Shape: shape}
		if first, second := sync(t, w, want), sync(t, w, want); !first || second {
			t.Fatalf("%+v: the first writing changed something: %t, the second: %t", shape, first, second)
		}
		if intact, err := w.Intact(); !intact {
			t.Fatalf("%+v is not intact: %v", shape, err)
		}
	}

	// People save the rule set, and load it again.
	kerneltest.Sh(t, "nft list ruleset")
	w := Writer{Conn: &conn, Shape: Shape{Bridge: "cni0", PodCIDRs: podCIDRs[:1]}}
	sync(t, w, want)
	saved := t.TempDir() + "/saved.nft"
	listing := kerneltest.Sh(t, "nft list ruleset | tee %s", saved)
	if !strings.Contains(listing, "guarded { type ifname elements = { \"veth1\" }") {
		t.Errorf("nft does not name the port: %s", listing)
	}
	kerneltest.Sh(t, "nft flush ruleset; nft -f %s", saved)
	if sync(t, w, want); sync(t, w, want) {
		t.Error("the tables that nft has loaded are not repaired at once")
	}
}

func TestFollowReadsWhatWasWritten(t *testing.T) {
	kerneltest.Isolate(t)
	var conn nft.Conn
	defer conn.Close()
	_, want := example()
	w := Writer{Conn: &conn, Shape: Shape{Bridge: "cni0", PodCIDRs: podCIDRs}}
	sync(t, w, want)
	allowed := func() (list []string) {
		for _, peer := range []netip.Addr{friend4, friend4.Next(), inside, beside} {
			for _, number := range []uint16{999, 1000, 1100, 1300, 1301} {
				ok, err := Follow(&conn, own4, spec.Ingress, peer, verdict.Port{Protocol: spec.TCP, Number: number})
				kerneltest.Must(t, err)
				if ok {
					list = append(list, netip.AddrPortFrom(peer, number).String())
				}
			}
		}
		return list
	}
	right := strings.Fields("10.42.2.2:1000 10.42.2.2:1100 10.42.2.2:1300 192.0.2.1:999 192.0.2.1:1000 192.0.2.1:1100 192.0.2.1:1300 192.0.2.1:1301")
	if got := allowed(); !slices.Equal(got, right) {
		t.Errorf("allowed: %v", got)
	}
	kerneltest.Sh(t, "nft flush map inet k3snet-policy pods4")
	if got := allowed(); !slices.Equal(got, right[3:]) {
		t.Errorf("without the pod's element: %v", got)
	}
	if changed, got := sync(t, w, want), allowed(); !changed || !slices.Equal(got, right) {
		t.Errorf("after the repair (%t): %v", changed, got)
	}
}
