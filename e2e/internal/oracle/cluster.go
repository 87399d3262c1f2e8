package oracle

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The tiers and the actions.
const (
	Admin    = "Admin"
	Baseline = "Baseline"

	Accept = "Accept"
	Deny   = "Deny"
	Pass   = "Pass"
)

// ClusterPolicy is a ClusterNetworkPolicy. The upstream types would raise this module's minimum version of Go, so the lab has the API
// server check these against the upstream CRD instead.
type ClusterPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              ClusterSpec `json:"spec"`
}

// ClusterSpec is the spec of a ClusterPolicy.
type ClusterSpec struct {
	Tier     string `json:"tier"`
	Priority int32  `json:"priority"`
	Subject  Peer   `json:"subject"`
	Ingress  []Rule `json:"ingress,omitempty"`
	Egress   []Rule `json:"egress,omitempty"`
}

// Rule has From for ingress and To for egress.
type Rule struct {
	Action    string     `json:"action"`
	From      []Peer     `json:"from,omitempty"`
	To        []Peer     `json:"to,omitempty"`
	Protocols []Protocol `json:"protocols,omitempty"`
}

// Peer has one field set. The last three are for egress only.
type Peer struct {
	Namespaces *metav1.LabelSelector `json:"namespaces,omitempty"`
	Pods       *Pods                 `json:"pods,omitempty"`
	Nodes      *metav1.LabelSelector `json:"nodes,omitempty"`
	Networks   []string              `json:"networks,omitempty"`
	// DomainNames match nothing, since k3snet does not follow DNS.
	DomainNames []string `json:"domainNames,omitempty"`
}

// Pods are those that both selectors match.
type Pods struct {
	NamespaceSelector metav1.LabelSelector `json:"namespaceSelector"`
	PodSelector       metav1.LabelSelector `json:"podSelector"`
}

// Protocol has one field set.
type Protocol struct {
	TCP       *Ports `json:"tcp,omitempty"`
	UDP       *Ports `json:"udp,omitempty"`
	SCTP      *Ports `json:"sctp,omitempty"`
	NamedPort string `json:"destinationNamedPort,omitempty"`
}

// Ports are a number or a range.
type Ports struct {
	Destination struct {
		Number int32 `json:"number,omitempty"`
		Range  struct {
			Start int32 `json:"start"`
			End   int32 `json:"end"`
		} `json:"range,omitzero"`
	} `json:"destinationPort"`
}

func (q question) askTier(tier string) (v Verdict, decided bool) {
	byPriority := func(a, b *ClusterPolicy) int {
		return cmp.Or(cmp.Compare(a.Spec.Priority, b.Spec.Priority), cmp.Compare(a.Name, b.Name))
	}
	for _, p := range slices.SortedFunc(slices.Values(q.ClusterPolicies), byPriority) {
		if p.Spec.Tier != tier || !q.holdsPod(p.Spec.Subject, q.subject) {
			continue
		}
		rules := p.Spec.Egress
		if q.direction == networkingv1.PolicyTypeIngress {
			rules = p.Spec.Ingress
		}
		for i, r := range rules {
			if slices.ContainsFunc(slices.Concat(r.From, r.To), q.isClusterPeer) && allOrAny(r.Protocols, q.isProtocol) {
				return Verdict{r.Action == Accept, fmt.Sprintf("%s %s rule %d", tier, p.Name, i)}, r.Action != Pass
			}
		}
	}
	return Verdict{}, false
}

func (w *World) holdsPod(p Peer, pod *corev1.Pod) bool {
	if p.Pods != nil {
		return w.inNamespaces(&p.Pods.NamespaceSelector, pod) && selects(&p.Pods.PodSelector, pod.Labels)
	}
	return w.inNamespaces(p.Namespaces, pod)
}

func (q question) isClusterPeer(p Peer) bool {
	switch {
	case p.Networks != nil:
		return slices.ContainsFunc(p.Networks, func(cidr string) bool { return q.peer.within(cidr) })
	case p.Nodes != nil:
		return q.peer.node != nil && selects(p.Nodes, q.peer.node.Labels)
	}
	return q.peer.pod != nil && q.holdsPod(p, q.peer.pod)
}

func (q question) isProtocol(p Protocol) bool {
	if p.NamedPort != "" {
		return q.receiver.serves(p.NamedPort, q.Packet)
	}
	ports := map[corev1.Protocol]*Ports{corev1.ProtocolTCP: p.TCP, corev1.ProtocolUDP: p.UDP, corev1.ProtocolSCTP: p.SCTP}[q.Protocol]
	if ports == nil {
		return false
	}
	d := ports.Destination
	return d.Number == q.Port || d.Range.Start <= q.Port && q.Port <= d.Range.End
}
