package main

import (
	"cmp"
	"context"
	"net/url"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/kube"
)

// session holds kubectl's flags, and connects by them.
type session struct {
	kubeconfig string
	overrides  clientcmd.ConfigOverrides
}

func newSession(root *cobra.Command) *session {
	s := &session{}
	flags, names := root.PersistentFlags(), clientcmd.RecommendedConfigOverrideFlags("")
	flags.StringVar(&s.kubeconfig, "kubeconfig", "", "Path to the kubeconfig file")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	names.ContextOverrideFlags.Namespace.Description = "The pods' namespace, for a command that names pods; for the others k3snet's own"
	names.Timeout.Description = "How long one request to the API may take, such as 2m; 0 means 30s"
	names.ClusterOverrideFlags.DisableCompression.Description = "Has no effect: answers are never compressed"
	clientcmd.BindOverrideFlags(&s.overrides, flags, names)
	_ = root.MarkPersistentFlagFilename("kubeconfig")
	_ = root.RegisterFlagCompletionFunc("context", s.completeContexts)
	_ = root.RegisterFlagCompletionFunc("namespace", s.completeNames("/api/v1/namespaces"))
	return s
}

func (s *session) caller() clientcmd.ClientConfig { return kube.Caller(s.kubeconfig, &s.overrides) }

// cluster returns the installation that is in --namespace, or else wherever it is.
func (s *session) cluster(ctx context.Context) (*remote.Cluster, error) {
	return s.clusterIn(ctx, s.overrides.Context.Namespace)
}

// clusterIn returns the installation in a namespace, or with "" wherever it is.
// That is for a command whose --namespace is the pods'.
func (s *session) clusterIn(ctx context.Context, namespace string) (*remote.Cluster, error) {
	api, err := kube.ConnectAs(s.caller())
	if err != nil {
		return nil, err
	}
	if namespace == "" {
		found, err := kube.List[kube.DaemonSet](ctx, api, "/apis/apps/v1/daemonsets", url.Values{"fieldSelector": {"metadata.name=" + remote.Name}})
		if err != nil && !kube.Refused(err) {
			return nil, err
		}
		if len(found) == 1 {
			namespace = found[0].Namespace
		}
	}
	return &remote.Cluster{API: api, Namespace: cmp.Or(namespace, "kube-system")}, nil
}

// connect is a command.Connect.
func (s *session) connect(ctx context.Context) (*kube.Client, string, error) {
	c, err := s.cluster(ctx)
	if err != nil {
		return nil, "", err
	}
	return c.API, c.Namespace, nil
}

// connectAsTold is a command.Connect that gives a namespace only if --namespace does.
func (s *session) connectAsTold(context.Context) (*kube.Client, string, error) {
	api, err := kube.ConnectAs(s.caller())
	return api, s.overrides.Context.Namespace, err
}
