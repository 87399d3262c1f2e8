// Package cluster knows the Nodes: it follows them in the API or in a file,
// and publishes this node's part.
package cluster

import (
	"context"
	"fmt"
	"os"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

// Load reads the Nodes once: from the nodes file if cfg names one, and else
// through client. self names this node, and may be empty.
func Load(ctx context.Context, client *kube.Client, cfg *config.Config, self string) (View, error) {
	store := NewStore(func() {})
	var err error
	if cfg.Node.NodesFile != "" {
		err = NewFile(cfg.Node.NodesFile, store, self).Load(ctx)
	} else {
		err = NewAPI(client, store, self, cfg.AnnotationPrefix).Load(ctx)
	}
	return store.View(), err
}

// NewAPI returns a source that fills store with the cluster's Nodes. self names
// this node; prefix starts flannel's annotations.
func NewAPI(client *kube.Client, store *Store, self, prefix string) *watch.Watcher[*plan.Node] {
	d := &decoder{self: self, prefix: prefix}
	decode := func(encoded watch.Message) (*plan.Node, error) {
		digest, err := d.scan(encoded)
		if err != nil {
			return nil, err
		}
		if old := store.get(string(d.raw.name)); old != nil && old.Digest == digest {
			return old, nil
		}
		return d.build(digest), nil
	}
	nodes := watch.Resource{Kind: "Nodes", Path: kube.NodesPath, Sample: watch.Named(kube.NodesPath, self)}
	return watch.New(client, nodes, decode, store)
}

// OwnName returns this node's name: the configured one, else that of the node
// of the configured Pod, else the host name. client may be nil.
func OwnName(ctx context.Context, client *kube.Client, cfg config.Node) (string, error) {
	if cfg.Name != "" {
		return cfg.Name, nil
	}
	if client == nil || cfg.PodName == "" || cfg.PodNamespace == "" {
		name, err := os.Hostname()
		return strings.ToLower(strings.TrimSpace(name)), err
	}
	var pod kube.Pod
	if err := client.Get(ctx, kube.Path(cfg.PodNamespace, "pods", cfg.PodName), &pod); err != nil {
		return "", fmt.Errorf("finding the node of Pod %s/%s: %w", cfg.PodNamespace, cfg.PodName, err)
	}
	if pod.Spec.NodeName == "" {
		return "", fmt.Errorf("the Pod %s/%s is on no node", cfg.PodNamespace, cfg.PodName)
	}
	return pod.Spec.NodeName, nil
}
