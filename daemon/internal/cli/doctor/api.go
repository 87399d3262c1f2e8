package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

func checkRBAC(ctx context.Context, f *facts) ([]Finding, error) {
	if f.cfg.Node.NodesFile != "" {
		return nil, errNotApplicable
	}
	const fix = "apply the ClusterRole and its binding from conf/k3snet.yaml, or from conf/k3snet-host.yaml for a daemon on the host"
	missing, err := missingRights(ctx, f)
	if len(missing) > 0 {
		return []Finding{{"the daemon's credentials lack these RBAC rights: " + strings.Join(missing, ", "), fix}}, nil
	}
	if kube.Code(err) == http.StatusUnauthorized {
		return []Finding{{
			"the API server refuses the daemon's credentials: " + err.Error(), "renew its kubeconfig, or restart its pod for a new token",
		}}, nil
	}
	for _, c := range f.status.Conditions {
		if c.Name == status.Credentials && !c.OK {
			return []Finding{{c.Message, c.Advice}}, nil
		}
	}
	return nil, err
}

func missingRights(ctx context.Context, f *facts) (missing []string, _ error) {
	client, err := kube.Connect(f.cfg.Node.Kubeconfig, f.cfg.Node.APIURL)
	if err != nil {
		return nil, fmt.Errorf("the daemon's credentials are not at hand: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	rights := []kube.Right{
		{Verb: "list", Resource: "nodes"},
		{Verb: "watch", Resource: "nodes"},
		{Verb: "patch", Resource: "nodes/status", Name: f.status.Node.Name},
		{Verb: "create", Resource: "events", Namespace: "default"},
	}
	if n := f.cfg.Node; n.Name == "" && n.PodName != "" {
		rights = append(rights, kube.Right{Verb: "get", Resource: "pods", Namespace: n.PodNamespace, Name: n.PodName})
	}
	lacking, err := client.Lacks(ctx, rights...)
	for _, r := range lacking {
		missing = append(missing, r.Verb+" "+r.Resource)
	}
	return missing, err
}

func checkPolicies(ctx context.Context, f *facts) ([]Finding, error) {
	if f.cfg.Node.NodesFile != "" {
		return nil, errNotApplicable
	}
	if !f.privileged {
		return nil, errNoRights
	}
	if enforced(f) {
		return nil, nil
	}
	hint := errors.New("give --kubeconfig with the right to list NetworkPolicies")
	if f.client == nil {
		return nil, hint
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	var list struct {
		Items []struct{ Metadata kube.Meta }
	}
	err := f.client.Get(ctx, "/apis/networking.k8s.io/v1/networkpolicies?limit=1", &list)
	if kube.Refused(err) {
		return nil, hint
	}
	if err != nil || len(list.Items) == 0 {
		return nil, err
	}
	return []Finding{{
		fmt.Sprintf("the cluster has NetworkPolicies, such as %s, and nothing on this node seems to enforce them", list.Items[0].Metadata),
		"k3snet enforces none: run a policy controller, such as k3s's own (do not pass --disable-network-policy), " +
			"kube-router or kube-network-policies",
	}}, nil
}

// enforcerSigns are in the names of the policy engines' tables, chains and links.
var enforcerSigns = regexp.MustCompile(`(?i)\b(KUBE-NWPLCY|KUBE-ROUTER|cali-|calico|cilium|antrea|WEAVE-NPC)|network-?polic`)

func enforced(f *facts) bool {
	var conn nft.Conn
	defer conn.Close()
	chains, _ := conn.Chains(nft.AnyFamily)
	links, _ := net.Interfaces()
	return slices.ContainsFunc(chains, func(c nft.ListedChain) bool { return enforcerSigns.MatchString(c.Table.Name + " " + c.Name) }) ||
		slices.ContainsFunc(links, func(l net.Interface) bool { return enforcerSigns.MatchString(l.Name) }) ||
		slices.ContainsFunc(f.legacy, func(t xt.Listing) bool { return enforcerSigns.MatchString(t.Rules) })
}
