package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/policy/source"
	"k3snet.io/k3snet/daemon/internal/status"
)

// apiUnreachable reports whether the daemon's way to the API is closed. A server that is only slow has answered once.
func (f *facts) apiUnreachable() bool {
	_, unconnected := errors.AsType[*net.OpError](f.rightsErr)
	failure, _ := errors.AsType[net.Error](f.rightsErr)
	return unconnected || failure != nil && failure.Timeout() && f.nodesErr != nil
}

func checkAPIServer(_ context.Context, f *facts) ([]Finding, error) {
	switch {
	case f.cfg.Node.NodesFile != "":
		return nil, errNotApplicable
	case f.usesService() && f.serviceErr != nil:
		return nil, errors.New("this node itself reaches no Service")
	case f.apiUnreachable():
		return []Finding{{
			"the API server cannot be reached, so this node misses changes to Nodes and policies: " + f.rightsErr.Error(),
			"check that it is up, and this node's route and the firewalls on the way to it",
		}}, nil
	case kube.Code(f.rightsErr) != 0:
		return nil, nil
	}
	return nil, f.rightsErr
}

func checkRBAC(_ context.Context, f *facts) ([]Finding, error) {
	if f.cfg.Node.NodesFile != "" {
		return nil, errNotApplicable
	}
	fix := "apply the ClusterRole and its binding from conf/k3snet.yaml, or from conf/k3snet-host.yaml for a daemon on the host"
	if f.cfg.NetworkPolicy {
		fix = strings.Replace(fix, "k3snet-host", "k3snet-host-policy", 1)
	}
	missing, err := f.lacking, f.rightsErr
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
	if f.cfg.NetworkPolicy {
		rights = append(rights, source.Rights()...)
	}
	lacking, err := client.Lacks(ctx, rights...)
	for _, r := range lacking {
		missing = append(missing, r.Verb+" "+r.Resource)
	}
	return missing, err
}
