package oracle

import (
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// PortNumbers are those that generated pods name, and that generated rules lie on or beside. Two are neighbours across a multiple of 256.
var PortNumbers = []int32{80, 1023, 1024, 65535}

// The vocabulary is small, so that selectors often match.
var (
	labelKeys   = []string{"app", "example.com/tier"}
	labelValues = []string{"a", "b", ""}
	portNames   = []string{"web", "dns", "admin"}
	protocols   = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolUDP, corev1.ProtocolSCTP}
)

// Generator makes random objects that the API server accepts.
type Generator struct {
	*rand.Rand
	Namespaces []string
	// Addrs are those around which blocks are drawn.
	Addrs []netip.Addr
}

// Pick returns a random element.
func Pick[T any](g *Generator, list []T) T { return list[g.IntN(len(list))] }

func some[T any](g *Generator, least, most int, one func() T) (list []T) {
	for range least + g.IntN(most-least+1) {
		list = append(list, one())
	}
	return list
}

func (g *Generator) oneIn(n int) bool { return g.IntN(n) == 0 }

// Labels returns some for a pod, a namespace or a node.
func (g *Generator) Labels() map[string]string {
	set := map[string]string{}
	for _, key := range labelKeys {
		if !g.oneIn(4) {
			set[key] = Pick(g, labelValues)
		}
	}
	return set
}

// Pod returns one with labels and named ports, which are a container's, a sidecar's or, to no effect, an init container's.
func (g *Generator) Pod(name string) *corev1.Pod {
	p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Pick(g, g.Namespaces), Labels: g.Labels()}}
	p.Spec.Containers = []corev1.Container{{Name: "main", Image: "none"}}
	p.Spec.InitContainers = []corev1.Container{
		{Name: "sidecar", Image: "none", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}, {Name: "init", Image: "none"},
	}
	for _, port := range portNames {
		main := &p.Spec.Containers[0]
		c := Pick(g, []*corev1.Container{main, main, &p.Spec.InitContainers[0], &p.Spec.InitContainers[1]})
		c.Ports = append(c.Ports, corev1.ContainerPort{Name: port, ContainerPort: Pick(g, PortNumbers), Protocol: Pick(g, protocols)})
	}
	return p
}

func (g *Generator) selector() *metav1.LabelSelector {
	s := &metav1.LabelSelector{}
	if g.oneIn(4) {
		s.MatchLabels = map[string]string{Pick(g, labelKeys): Pick(g, labelValues)}
	}
	s.MatchExpressions = some(g, 0, 1+g.IntN(4)/3, func() metav1.LabelSelectorRequirement {
		r := metav1.LabelSelectorRequirement{Key: Pick(g, labelKeys), Operator: Pick(g, []metav1.LabelSelectorOperator{
			metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn, metav1.LabelSelectorOpExists, metav1.LabelSelectorOpDoesNotExist,
		})}
		if r.Operator == metav1.LabelSelectorOpIn || r.Operator == metav1.LabelSelectorOpNotIn {
			r.Values = some(g, 1, 2, func() string { return Pick(g, labelValues) })
		}
		return r
	})
	return s
}

func (g *Generator) namespaceSelector() *metav1.LabelSelector {
	if g.oneIn(4) {
		return &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: Pick(g, g.Namespaces)}}
	}
	return g.selector()
}

// around returns a block from all addresses down to a alone.
func (g *Generator) around(a netip.Addr) netip.Prefix {
	lengths := []int{0, 16, 24, 29, 31, 32}
	if a.Is6() {
		lengths = []int{0, 32, 64, 125, 127, 128}
	}
	return netip.PrefixFrom(a, Pick(g, lengths)).Masked()
}

func (g *Generator) block() *networkingv1.IPBlock {
	outer := g.around(Pick(g, g.Addrs))
	b := &networkingv1.IPBlock{CIDR: outer.String()}
	for range g.IntN(6) {
		if inner := g.around(Pick(g, g.Addrs)); inner.Bits() > outer.Bits() && outer.Overlaps(inner) {
			b.Except = append(b.Except, inner.String())
		}
	}
	return b
}

// span returns a range whose ends are on or beside PortNumbers.
func (g *Generator) span() (first, last int32) {
	for first >= last {
		first, last = Pick(g, PortNumbers)+g.Int32N(3)-1, min(65535, Pick(g, PortNumbers)+g.Int32N(3)-1)
	}
	return first, last
}

func (g *Generator) peer() (p networkingv1.NetworkPolicyPeer) {
	switch g.IntN(5) {
	case 0:
		p.PodSelector = g.selector()
	case 1:
		p.NamespaceSelector = g.namespaceSelector()
	case 2:
		p.PodSelector, p.NamespaceSelector = g.selector(), g.namespaceSelector()
	default:
		p.IPBlock = g.block()
	}
	return p
}

func (g *Generator) port() (p networkingv1.NetworkPolicyPort) {
	if !g.oneIn(4) {
		p.Protocol = new(Pick(g, protocols))
	}
	switch g.IntN(7) {
	case 0, 1:
		p.Port = new(intstr.FromInt32(Pick(g, PortNumbers)))
	case 2, 3:
		p.Port = new(intstr.FromString(Pick(g, append(portNames, "nobodys"))))
	case 4, 5:
		first, last := g.span()
		p.Port, p.EndPort = new(intstr.FromInt32(first)), &last
	}
	return p
}

// Policy returns a NetworkPolicy. It may have rules for a direction that it does not govern.
func (g *Generator) Policy(name string) *networkingv1.NetworkPolicy {
	const in, out = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Pick(g, g.Namespaces)},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *g.selector(),
			PolicyTypes: Pick(g, [][]networkingv1.PolicyType{nil, {in}, {out}, {in, out}}),
			Ingress: some(g, 0, 3, func() networkingv1.NetworkPolicyIngressRule {
				return networkingv1.NetworkPolicyIngressRule{From: some(g, 0, 3, g.peer), Ports: some(g, 0, 3, g.port)}
			}),
			Egress: some(g, 0, 3, func() networkingv1.NetworkPolicyEgressRule {
				return networkingv1.NetworkPolicyEgressRule{To: some(g, 0, 3, g.peer), Ports: some(g, 0, 3, g.port)}
			}),
		},
	}
}

func (g *Generator) pods() Peer {
	if g.oneIn(2) {
		return Peer{Namespaces: g.namespaceSelector()}
	}
	return Peer{Pods: &Pods{*g.namespaceSelector(), *g.selector()}}
}

func (g *Generator) destination() Peer {
	switch g.IntN(4) {
	case 0:
		return Peer{Nodes: g.selector()}
	case 1:
		networks := some(g, 1, 3, func() string { return g.around(Pick(g, g.Addrs)).String() })
		slices.Sort(networks)
		return Peer{Networks: slices.Compact(networks)}
	}
	return g.pods()
}

// rule gives a port a name only if all peers are pods, as the CRD demands.
func (g *Generator) rule(from, to []Peer) Rule {
	onlyPods := !slices.ContainsFunc(to, func(p Peer) bool { return p.Nodes != nil || p.Networks != nil })
	return Rule{Action: Pick(g, []string{Accept, Deny, Pass}), From: from, To: to, Protocols: some(g, 0, 2, func() Protocol {
		if onlyPods && g.oneIn(4) {
			return Protocol{NamedPort: Pick(g, portNames)}
		}
		ports := &Ports{}
		if d := &ports.Destination; g.oneIn(2) {
			d.Number = Pick(g, PortNumbers)
		} else {
			d.Range.Start, d.Range.End = g.span()
		}
		return Pick(g, []Protocol{{TCP: ports}, {TCP: ports}, {UDP: ports}, {UDP: ports}, {SCTP: ports}})
	})}
}

// ClusterPolicy returns one whose priority is often that of another.
func (g *Generator) ClusterPolicy(name string) *ClusterPolicy {
	return &ClusterPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: "policy.networking.k8s.io/v1beta1", Kind: "ClusterNetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: ClusterSpec{
			Tier: Pick(g, []string{Admin, Baseline}), Priority: Pick(g, []int32{0, 9, 10, 1000}), Subject: g.pods(),
			Ingress: some(g, 0, 4, func() Rule { return g.rule(some(g, 1, 2, g.pods), nil) }),
			Egress:  some(g, 0, 4, func() Rule { return g.rule(nil, some(g, 1, 2, g.destination)) }),
		},
	}
}
