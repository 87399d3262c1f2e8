package fleet

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// Admits reports whether the DaemonSet's nodeSelector and affinity let it run on a node, once it is not parked.
func Admits(template kube.PodSpec, node kube.NodeObject) bool {
	for key, want := range template.NodeSelector {
		if got, has := node.Labels[key]; key != parkKey && (!has || got != want) {
			return false
		}
	}
	terms := template.Affinity.NodeAffinity.Required.NodeSelectorTerms
	return len(terms) == 0 || slices.ContainsFunc(terms, func(t kube.NodeSelectorTerm) bool {
		failsByLabel := func(r kube.Requirement) bool { return !holds(r, node.Labels) }
		// The only field that can be matched is the name.
		failsByName := func(r kube.Requirement) bool { return slices.Contains(r.Values, node.Name) != (r.Operator == "In") }
		isEmpty := len(t.MatchExpressions)+len(t.MatchFields) == 0
		return !isEmpty && !slices.ContainsFunc(t.MatchExpressions, failsByLabel) && !slices.ContainsFunc(t.MatchFields, failsByName)
	})
}

func holds(r kube.Requirement, set labels.Set) bool {
	operator := selection.Operator(strings.ToLower(r.Operator))
	if r.Operator == "DoesNotExist" {
		operator = selection.DoesNotExist
	}
	requirement, err := labels.NewRequirement(r.Key, operator, r.Values)
	return err == nil && requirement.Matches(set)
}
