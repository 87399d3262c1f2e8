// Package oracle says what network policies allow, straight from the specification and one packet at a time. It shares no code with
// the daemon, whose verdicts the tests compare with its own.
package oracle

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// World is what the API server holds.
type World struct {
	Namespaces      []*corev1.Namespace
	Nodes           []*corev1.Node
	Pods            []*corev1.Pod
	Policies        []*networkingv1.NetworkPolicy
	ClusterPolicies []*ClusterPolicy
}

// ICMP stands for any protocol that has no ports.
const ICMP corev1.Protocol = "ICMP"

// Packet is the first of a connection, after DNAT and before masquerade.
type Packet struct {
	From, To netip.Addr
	Protocol corev1.Protocol
	Port     int32
}

// An end is an address, and whose it is.
type end struct {
	// names has the address and, if that is one of a node's in its pod range, the node's InternalIP.
	names []netip.Addr
	pod   *corev1.Pod
	node  *corev1.Node
}

func (w *World) find(addr netip.Addr) end {
	e := end{names: []netip.Addr{addr}}
	for _, p := range w.Pods {
		finished := p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
		holds := slices.Contains(p.Status.PodIPs, corev1.PodIP{IP: addr.String()})
		if holds && !finished && !p.Spec.HostNetwork && (e.pod == nil || e.pod.CreationTimestamp.Before(&p.CreationTimestamp)) {
			e.pod = p
		}
	}
	for _, n := range w.Nodes {
		inRange := slices.ContainsFunc(n.Spec.PodCIDRs, func(text string) bool {
			first := netip.MustParsePrefix(text).Addr()
			return addr == first || addr == first.Next()
		})
		for _, a := range n.Status.Addresses {
			listed, err := netip.ParseAddr(a.Address)
			if err != nil {
				continue
			}
			if listed == addr || inRange {
				e.node = n
			}
			if inRange && a.Type == corev1.NodeInternalIP && listed.Is4() == addr.Is4() {
				e.names = append(e.names, listed)
			}
		}
	}
	return e
}

// within reports whether one of the end's names is in cidr and in no exception.
func (e end) within(cidr string, except ...string) bool {
	return slices.ContainsFunc(e.names, func(a netip.Addr) bool {
		holds := func(text string) bool { return netip.MustParsePrefix(text).Contains(a) }
		return holds(cidr) && !slices.ContainsFunc(except, holds)
	})
}

// serves reports whether the end is a pod that has this name for the packet's port.
func (e end) serves(name string, p Packet) bool {
	if e.pod == nil {
		return false
	}
	sidecars := slices.DeleteFunc(slices.Clone(e.pod.Spec.InitContainers), func(c corev1.Container) bool {
		return c.RestartPolicy == nil || *c.RestartPolicy != corev1.ContainerRestartPolicyAlways
	})
	for _, c := range slices.Concat(e.pod.Spec.Containers, sidecars) {
		for _, port := range c.Ports {
			if port.Name == name && port.ContainerPort == p.Port && cmp.Or(port.Protocol, corev1.ProtocolTCP) == p.Protocol {
				return true
			}
		}
	}
	return false
}

// selects is false for a nil selector.
func selects(s *metav1.LabelSelector, set map[string]string) bool {
	selector, err := metav1.LabelSelectorAsSelector(s)
	if err != nil {
		panic(err) // the API server accepts no such selector
	}
	return selector.Matches(labels.Set(set))
}

func (w *World) inNamespaces(s *metav1.LabelSelector, p *corev1.Pod) bool {
	return slices.ContainsFunc(w.Namespaces, func(ns *corev1.Namespace) bool { return ns.Name == p.Namespace && selects(s, ns.Labels) })
}
