package compile

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// BenchmarkChange has 50,000 pods of 1,000 apps, and 100 local ones. In "crowded" every policy selects every local pod.
func BenchmarkChange(b *testing.B) {
	for _, crowded := range []bool{false, true} {
		app := func(i int) spec.Selector { return spec.Selector{{Key: "app", Values: []string{fmt.Sprint(i % 1000)}}} }
		policy := func(i int) *spec.Policy {
			p := &spec.Policy{Tier: spec.Namespaced, Isolates: [2]bool{true}, Subject: spec.Pods{Pods: app(i)}}
			if crowded {
				p.Subject.Pods = nil
			}
			p.Rules[spec.Ingress] = []spec.Rule{{
				Peers: []spec.Peer{{Pods: &spec.Pods{Pods: app(i + 1)}}, {Pods: &spec.Pods{Namespace: fmt.Sprint(i % 10)}}},
				Ports: []spec.Port{{Protocol: spec.TCP, First: uint16(1000 + i), Last: uint16(1000 + i)}},
			}}
			return p
		}
		in := Input{World: &verdict.World{Namespaces: map[string]spec.Labels{}}, PodCIDRs: ownCIDRs, Local: map[netip.Addr]*spec.LocalPod{}}
		c, remote, local := New(), netip.MustParseAddr("10.64.0.0"), locals[0]
		for i := range 1000 {
			identity := &spec.Identity{Namespace: fmt.Sprint(i % 100), Labels: spec.Labels{"app": fmt.Sprint(i)}}
			in.Policies, in.World.Namespaces[identity.Namespace] = append(in.Policies, policy(i)), nil
			for range 50 {
				remote = remote.Next()
				c.ChangePods([]spec.PodChange{{New: &spec.Pod{Identity: identity, Addrs: []netip.Addr{remote}}}})
			}
			if i < 100 {
				in.Local[local], local = &spec.LocalPod{Pod: spec.Pod{Identity: identity}}, local.Next()
			}
		}
		take := func() {
			c.Set(in, everything, false)
			c.Changes()
		}
		take()
		name := map[bool]string{true: "crowded/"}[crowded]
		b.Run(name+"local pod", func(b *testing.B) {
			for b.Loop() {
				take()
			}
			b.ReportMetric(float64(len(slices.Collect(c.Entries))), "entries")
		})
		b.Run(name+"policy", func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				in.Policies = slices.Clone(in.Policies)
				in.Policies[0] = policy(0)
				in.Policies[0].Rules[spec.Ingress][0].Peers[0].Pods.Pods = app(500 + i)
				take()
			}
		})
		b.Run(name+"remote pod", func(b *testing.B) {
			pod := &spec.Pod{Identity: c.PodAt(remote.Prev()).Identity, Addrs: []netip.Addr{remote.Next()}}
			for change := (spec.PodChange{New: pod}); b.Loop(); change.Old, change.New = change.New, change.Old {
				c.ChangePods([]spec.PodChange{change})
				c.Changes()
			}
		})
	}
}
