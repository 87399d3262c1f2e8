// Package fleet acts on a whole cluster's k3snet from outside it, with the
// caller's credentials: it finds the DaemonSet and runs pods from its image.
package fleet

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// Name is that of every object in the manifest.
const Name = "k3snet"

const (
	nameLabel = "app.kubernetes.io/name"
	runLabel  = "k3snet.io/run"
)

// Fleet is one command's run against an installation.
type Fleet struct {
	Client    *kube.Client
	Namespace string
	// Run is unique, and labels all that this run creates.
	Run string

	purpose   string
	out       io.Writer
	daemonSet kube.DaemonSet
	// manifest is the DaemonSet with every field.
	manifest json.RawMessage
	// daemon is the index of the daemon's container.
	daemon int
}

// Open checks that the caller has the rights that every run needs, and those
// given. Then it reads the DaemonSet. purpose names the pods that the run creates.
func Open(ctx context.Context, client *kube.Client, namespace, purpose string, out io.Writer, rights ...kube.Right) (*Fleet, error) {
	f := &Fleet{Client: client, Namespace: namespace, Run: strings.ToLower(rand.Text()[:6]), purpose: purpose, out: out}
	err := f.checkRights(ctx, append([]kube.Right{
		{Verb: "get", Group: "apps", Resource: "daemonsets", Namespace: namespace},
		{Verb: "list", Resource: "nodes"},
		{Verb: "create", Resource: "pods", Namespace: namespace},
		{Verb: "list", Resource: "pods", Namespace: namespace},
		{Verb: "delete", Resource: "pods", Namespace: namespace},
	}, rights...))
	if err != nil {
		return nil, err
	}
	err = client.Get(ctx, kube.DaemonSetPath(namespace, Name), &f.manifest)
	if kube.Code(err) == http.StatusNotFound {
		return nil, fmt.Errorf("there is no DaemonSet %s in the namespace %s: give --namespace if it is elsewhere", Name, namespace)
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(f.manifest, &f.daemonSet); err != nil {
		return nil, fmt.Errorf("read the DaemonSet: %w", err)
	}
	f.daemon = slices.IndexFunc(f.template().Containers, func(c kube.Container) bool { return c.Name == Name })
	if f.daemon < 0 {
		return nil, fmt.Errorf("the DaemonSet %s has no container named %s", f.daemonSet, Name)
	}
	return f, nil
}

func (f *Fleet) checkRights(ctx context.Context, rights []kube.Right) error {
	missing, err := f.Client.Lacks(ctx, rights...)
	if err != nil {
		return fmt.Errorf("check your rights: %w", err)
	}
	if len(missing) == 0 {
		return nil
	}
	var lines strings.Builder
	for _, r := range missing {
		where := "in " + r.Namespace
		if r.Namespace == "" {
			where = "cluster-wide"
		}
		fmt.Fprintf(&lines, "\n  %s %s %s", r.Verb, r.Resource, where)
	}
	return fmt.Errorf("nothing was done, because your credentials lack these rights:%s", &lines)
}

// Say prints a line of progress.
func (f *Fleet) Say(format string, args ...any) { _, _ = fmt.Fprintf(f.out, format+"\n", args...) }

func (f *Fleet) template() kube.PodSpec { return f.daemonSet.Spec.Template.Spec }

// Path is kube.Path in the installation's namespace.
func (f *Fleet) Path(resource string, name ...string) string {
	return kube.Path(f.Namespace, resource, name...)
}

// Nodes lists the DaemonSet's nodes, narrowed by a label selector if one is
// given.
func (f *Fleet) Nodes(ctx context.Context, selector string) ([]kube.NodeObject, error) {
	var terms []string
	if selector != "" {
		terms = append(terms, selector)
	}
	for key, value := range f.template().NodeSelector {
		if key != parkKey {
			terms = append(terms, key+"="+value)
		}
	}
	return kube.List[kube.NodeObject](ctx, f.Client, kube.NodesPath, kube.Labelled(strings.Join(terms, ",")))
}
