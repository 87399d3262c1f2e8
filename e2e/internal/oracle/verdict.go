package oracle

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Verdict is one direction's. A connection needs that of both.
type Verdict struct {
	Allowed bool
	Why     string
}

// A question is a packet as the policies of one of its ends, the subject, see it.
type question struct {
	*World
	Packet
	direction      networkingv1.PolicyType
	subject        *corev1.Pod
	peer, receiver end
}

// Egress returns the verdict of the sender's policies.
func (w *World) Egress(p Packet) Verdict {
	to := w.find(p.To)
	return question{w, p, networkingv1.PolicyTypeEgress, w.find(p.From).pod, to, to}.answer()
}

// Ingress returns the verdict of the receiver's policies.
func (w *World) Ingress(p Packet) Verdict {
	from, to := w.find(p.From), w.find(p.To)
	if to.pod != nil && from.node != nil && from.node.Name == to.pod.Spec.NodeName {
		return Verdict{true, "from the pod's own node"}
	}
	return question{w, p, networkingv1.PolicyTypeIngress, to.pod, from, to}.answer()
}

func (q question) answer() Verdict {
	if q.subject == nil {
		return Verdict{true, "no pod"}
	}
	if v, decided := q.askTier(Admin); decided {
		return v
	}
	if v, decided := q.askNetworkPolicies(); decided {
		return v
	}
	if v, decided := q.askTier(Baseline); decided {
		return v
	}
	return Verdict{true, "by default"}
}

func (q question) askNetworkPolicies() (v Verdict, isolated bool) {
	for _, p := range q.Policies {
		if p.Namespace != q.subject.Namespace || !selects(&p.Spec.PodSelector, q.subject.Labels) || !governs(p.Spec, q.direction) {
			continue
		}
		v, isolated = Verdict{false, fmt.Sprintf("NetworkPolicy %s/%s isolates", p.Namespace, p.Name)}, true
		rules := p.Spec.Egress
		if q.direction == networkingv1.PolicyTypeIngress {
			rules = nil
			for _, r := range p.Spec.Ingress {
				rules = append(rules, networkingv1.NetworkPolicyEgressRule{To: r.From, Ports: r.Ports})
			}
		}
		for i, r := range rules {
			if allOrAny(r.To, q.isPeer) && allOrAny(r.Ports, q.isPort) {
				return Verdict{true, fmt.Sprintf("NetworkPolicy %s/%s rule %d", p.Namespace, p.Name, i)}, true
			}
		}
	}
	return v, isolated
}

func governs(s networkingv1.NetworkPolicySpec, direction networkingv1.PolicyType) bool {
	if len(s.PolicyTypes) == 0 {
		return direction == networkingv1.PolicyTypeIngress || len(s.Egress) > 0
	}
	return slices.Contains(s.PolicyTypes, direction)
}

func allOrAny[T any](list []T, matches func(T) bool) bool {
	return len(list) == 0 || slices.ContainsFunc(list, matches)
}

func (q question) isPeer(p networkingv1.NetworkPolicyPeer) bool {
	pod := q.peer.pod
	switch {
	case p.IPBlock != nil:
		return q.peer.within(p.IPBlock.CIDR, p.IPBlock.Except...)
	case pod == nil, p.PodSelector != nil && !selects(p.PodSelector, pod.Labels):
		return false
	case p.NamespaceSelector == nil:
		return pod.Namespace == q.subject.Namespace
	}
	return q.inNamespaces(p.NamespaceSelector, pod)
}

func (q question) isPort(p networkingv1.NetworkPolicyPort) bool {
	protocol := corev1.ProtocolTCP
	if p.Protocol != nil {
		protocol = *p.Protocol
	}
	switch {
	case protocol != q.Protocol:
		return false
	case p.Port == nil:
		return true
	case p.Port.Type == intstr.String:
		return q.receiver.serves(p.Port.StrVal, q.Packet)
	}
	return p.Port.IntVal <= q.Port && q.Port <= *cmp.Or(p.EndPort, &p.Port.IntVal)
}
