package smoke

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/pkg/config"
)

// guardedLabel marks the pods that the run's NetworkPolicy selects.
const guardedLabel = "k3snet.io/guarded"

// skip leaves a kind of check out. The first reason holds.
func (t *test) skip(k kind, why string) { t.skipped[k] = cmp.Or(t.skipped[k], why) }

// skipBySettings leaves out what the flags and k3snet's settings rule out.
func (t *test) skipBySettings(cfg config.Config) {
	for _, k := range skippable {
		if slices.ContainsFunc(t.Skip, func(word string) bool { return strings.EqualFold(word, k.word()) }) {
			t.skip(k, "--skip names it")
		}
	}
	if cfg.HairpinMode == "none" {
		t.skip(hairpin, "hairpinMode is none")
	}
	if !cfg.NetworkPolicy {
		t.skip(policy, "networkPolicy is off")
	}
	if cfg.NetworkPolicyAudit {
		t.skip(policy, "with networkPolicyAudit nothing is dropped")
	}
	if len(t.Egress) == 0 {
		t.skip(egress, "give --egress=HOST:PORT, a place outside the cluster that pods should reach")
	}
}

// skipIfForbidden leaves a kind out if err is the API's refusal of what it needs, as by a quota
// or a Pod Security Standard. It reports whether to try again without.
func (t *test) skipIfForbidden(k kind, err error) bool {
	if t.skipped[k] != "" || kube.Code(err) != http.StatusForbidden {
		return false
	}
	t.skip(k, err.Error())
	return true
}

// mayGuard leaves the policy check out unless a policy of the run's own would decide alone.
func (t *test) mayGuard(ctx context.Context) error {
	if t.skipped[policy] != "" {
		return nil
	}
	for _, verb := range []string{"create", "list", "delete"} {
		missing, err := t.Client.Lacks(ctx, kube.Right{Verb: verb, Group: "networking.k8s.io", Resource: policies, Namespace: t.Fleet.Namespace})
		if err != nil || len(missing) > 0 {
			t.skip(policy, fmt.Sprintf("your credentials may not %s %s in %s", verb, policies, t.Fleet.Namespace))
			return err
		}
	}
	others, err := kube.List[struct {
		Metadata kube.Meta
		Spec     struct {
			PodSelector metav1.LabelSelector
			Ingress     []struct{}
		}
	}](ctx, t.Client, t.Path(policies), nil)
	for _, other := range others {
		selector, invalid := metav1.LabelSelectorAsSelector(&other.Spec.PodSelector)
		if invalid == nil && len(other.Spec.Ingress) > 0 && selector.Matches(labels.Set(t.Labels(nil))) {
			t.skip(policy, fmt.Sprintf("the NetworkPolicy %s also lets traffic in to the test's pods", other.Metadata))
		}
	}
	return err
}

// guard closes all but one port of the servers.
func (t *test) guard(ctx context.Context) error {
	if t.skipped[policy] != "" {
		return nil
	}
	err := t.Client.Create(ctx, t.Path(policies), kube.Object{
		"metadata": t.Metadata(t.NameFor("guard", 0), nil),
		"spec": kube.Object{
			"podSelector": kube.Object{"matchLabels": kube.Object{guardedLabel: t.Run}},
			"ingress":     []kube.Object{{"ports": []kube.Object{{"port": agentPort}, {"port": agentPort, "protocol": "UDP"}}}},
		},
	}, nil)
	if t.skipIfForbidden(policy, err) {
		return nil
	}
	return err
}
