// Package checkup is "kubectl k3snet doctor": it runs doctor on every node, adds
// what only the API shows, and merges it all by cause. Only this file does I/O.
package checkup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/policy/source"
)

const dnsNamespace, dnsLabels = "kube-system", "k8s-app=kube-dns"

// Run examines the nodes of a survey.
func Run(ctx context.Context, c *remote.Cluster, scope overview.Scope, survey overview.Report) (Report, error) {
	e := Evidence{Survey: survey}
	e.API = readService(ctx, c.API, "default", "component=apiserver,provider=kubernetes")
	e.DNS = readService(ctx, c.API, dnsNamespace, dnsLabels)
	e.DNSPolicy = readDNSPolicy(ctx, c.API)
	e.Policies.Count, e.Policies.Example, e.Policies.Err = source.Count(ctx, c.API)

	entered := slices.DeleteFunc(slices.Clone(survey.Nodes), func(n overview.Node) bool { return n.Status == nil })
	progress := terminal.StartProgress(scope.Progress, "Running doctor on the nodes", len(entered))
	defer progress.End()
	e.Nodes = remote.Each(entered, func(n overview.Node) Diagnosis {
		defer progress.Step()
		return diagnose(ctx, c, scope, n, e.DNS)
	})
	return Merge(e), context.Cause(ctx)
}

func diagnose(ctx context.Context, c *remote.Cluster, scope overview.Scope, n overview.Node, dns Service) Diagnosis {
	d := Diagnosis{Node: n}
	args := []string{"doctor", "--output=json"}
	if dns.Ready > 0 {
		args = append(args, "--dns="+dns.Address.String())
	}
	answer, err := scope.Run(ctx, c, n.Name, args...)
	if errors.Is(err, remote.ErrTooOld) {
		answer, err = scope.Run(ctx, c, n.Name, args[:2]...)
	}
	// A finding makes doctor exit 1.
	if unread := json.Unmarshal(answer, &d); unread != nil {
		d.Err = cmp.Or(err, unread)
	}
	d.Raw = answer
	return d
}

// readDNSPolicy finds none without the rights to look, and then a silent DNS is reported.
func readDNSPolicy(ctx context.Context, api *kube.Client) string {
	policies, _ := kube.List[networkPolicy](ctx, api, "/apis/networking.k8s.io/v1/namespaces/"+dnsNamespace+"/networkpolicies", nil)
	pods, _ := kube.List[kube.Pod](ctx, api, kube.Path(dnsNamespace, "pods"), kube.Labelled(dnsLabels))
	return restricting(policies, pods)
}

func readService(ctx context.Context, api *kube.Client, namespace, labels string) (s Service) {
	services, err := kube.List[struct {
		Metadata kube.Meta
		Spec     struct{ ClusterIP string }
	}](ctx, api, kube.Path(namespace, "services"), kube.Labelled(labels))
	if err != nil {
		return Service{Err: err}
	}
	for _, service := range services {
		// A headless one, as for metrics, has no address.
		if address, err := netip.ParseAddr(service.Spec.ClusterIP); err == nil && !s.Address.IsValid() {
			s.Name, s.Address = service.Metadata.Name, address
		}
	}
	if !s.Address.IsValid() {
		return Service{Err: fmt.Errorf("no Service in %s has the labels %s", namespace, labels)}
	}
	lists, err := kube.List[struct {
		Endpoints []struct {
			NodeName   string
			Conditions struct{ Ready *bool }
		}
	}](ctx, api, "/apis/discovery.k8s.io/v1/namespaces/"+namespace+"/endpointslices", kube.Labelled("kubernetes.io/service-name="+s.Name))
	for _, list := range lists {
		for _, e := range list.Endpoints {
			if e.Conditions.Ready == nil || *e.Conditions.Ready {
				s.Ready++
			}
			s.Nodes = append(s.Nodes, e.NodeName)
		}
	}
	s.Err = err
	return s
}
