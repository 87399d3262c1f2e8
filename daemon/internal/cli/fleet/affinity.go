package fleet

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// admits reports whether the DaemonSet's node affinity lets it run on a node.
func (f *Fleet) admits(node kube.NodeObject) bool {
	terms := f.template().Affinity.NodeAffinity.Required.NodeSelectorTerms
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
