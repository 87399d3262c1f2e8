package checkup

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"k3snet.io/k3snet/daemon/internal/kube"
)

type networkPolicy struct {
	Metadata kube.Meta
	Spec     struct {
		PodSelector metav1.LabelSelector
		PolicyTypes []string
		Ingress     []ingressRule
	}
}

type ingressRule struct {
	From  []struct{}
	Ports []struct{ Protocol string }
}

// opensUDP reports whether the rule admits some UDP from anywhere.
func (r ingressRule) opensUDP() bool {
	return len(r.From) == 0 && (len(r.Ports) == 0 || slices.Contains(r.Ports, struct{ Protocol string }{"UDP"}))
}

// restricting names a policy that limits who may send UDP to one of the pods, if there is one.
func restricting(policies []networkPolicy, pods []kube.Pod) string {
	for _, pod := range pods {
		name, open := "", false
		for _, p := range policies {
			selector, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector)
			if err == nil && slices.Contains(p.Spec.PolicyTypes, "Ingress") && selector.Matches(labels.Set(pod.Labels)) {
				name, open = p.Metadata.String(), open || slices.ContainsFunc(p.Spec.Ingress, ingressRule.opensUDP)
			}
		}
		if name != "" && !open {
			return name
		}
	}
	return ""
}
