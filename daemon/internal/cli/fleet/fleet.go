// Package fleet acts on a whole cluster's k3snet from outside it, with the
// caller's credentials: it finds the DaemonSet and runs pods from its image.
package fleet

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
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

var errNoDaemonSet = errors.New("there is no DaemonSet " + Name)

// Open checks that the caller has the rights that every run needs, and those
// given. Then it reads the DaemonSet. purpose names the pods that the run creates.
func Open(ctx context.Context, client *kube.Client, namespace, purpose string, out io.Writer, rights ...kube.Right) (*Fleet, error) {
	f := newFleet(client, namespace, purpose, out)
	if err := f.checkRights(ctx, rights); err != nil {
		return nil, err
	}
	return f, f.read(ctx)
}

func newFleet(client *kube.Client, namespace, purpose string, out io.Writer) *Fleet {
	return &Fleet{Client: client, Namespace: namespace, Run: strings.ToLower(rand.Text()[:6]), purpose: purpose, out: out}
}

func (f *Fleet) read(ctx context.Context) error {
	err := f.Client.Get(ctx, kube.DaemonSetPath(f.Namespace, Name), &f.manifest)
	if kube.Code(err) == http.StatusNotFound {
		return fmt.Errorf("%w in the namespace %s: give --namespace if it is elsewhere", errNoDaemonSet, f.Namespace)
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(f.manifest, &f.daemonSet); err != nil {
		return fmt.Errorf("read the DaemonSet: %w", err)
	}
	f.daemon = slices.IndexFunc(f.template().Containers, func(c kube.Container) bool { return c.Name == Name })
	if f.daemon < 0 {
		return fmt.Errorf("the DaemonSet %s has no container named %s", f.daemonSet, Name)
	}
	return nil
}

func (f *Fleet) checkRights(ctx context.Context, further []kube.Right) error {
	rights := append([]kube.Right{
		{Verb: "get", Group: "apps", Resource: "daemonsets", Namespace: f.Namespace},
		{Verb: "list", Resource: "nodes"},
		{Verb: "create", Resource: "pods", Namespace: f.Namespace},
		{Verb: "list", Resource: "pods", Namespace: f.Namespace},
		{Verb: "delete", Resource: "pods", Namespace: f.Namespace},
	}, further...)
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
func (f *Fleet) Say(format string, args ...any) { terminal.Say(f.out, format, args...) }

func (f *Fleet) template() kube.PodSpec { return f.daemonSet.Spec.Template.Spec }

// Path is kube.Path in the installation's namespace, for a core resource or networkpolicies.
func (f *Fleet) Path(resource string, name ...string) string {
	path := kube.Path(f.Namespace, resource, name...)
	if resource == "networkpolicies" {
		return "/apis/networking.k8s.io" + strings.TrimPrefix(path, "/api")
	}
	return path
}

// Nodes lists the DaemonSet's nodes, narrowed by a label selector if one is
// given.
func (f *Fleet) Nodes(ctx context.Context, selector string) ([]kube.NodeObject, error) {
	nodes, err := kube.List[kube.NodeObject](ctx, f.Client, kube.NodesPath, kube.Labelled(selector))
	return slices.DeleteFunc(nodes, func(n kube.NodeObject) bool { return !Admits(f.template(), n) }), err
}
