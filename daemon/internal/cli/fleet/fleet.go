// Package fleet acts on a whole cluster's k3snet from outside it, with the
// caller's credentials: it finds the DaemonSet and runs pods from its image.
package fleet

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// Name is that of every object in the manifest.
const Name = "k3snet"

const (
	nameLabel = "app.kubernetes.io/name"
	runLabel  = "k3snet.io/run"
)

// Object is a Kubernetes object, or part of one, on its way to the API.
type Object = map[string]any

// Fleet is one command's run against an installation.
type Fleet struct {
	Client    *kube.Client
	Namespace string
	// Run is unique, and labels all that this run creates.
	Run string

	purpose   string
	daemonSet struct {
		Metadata struct{ Labels map[string]string }
		Spec     struct {
			Template struct{ Spec json.RawMessage }
		}
	}
	template podSpec
}

type podSpec struct {
	NodeSelector     map[string]string
	ImagePullSecrets []Object
	Volumes          []Object
	Containers       []container
}

type container struct {
	Name, Image, ImagePullPolicy string
	Args                         []string
	VolumeMounts                 []Object
}

// Right is permission for some verbs on a resource, such as "pods/log".
type Right struct {
	Group, Resource string
	Verbs           []string
	ClusterWide     bool
}

// Open checks the caller's rights, then reads the DaemonSet. purpose names the
// pods that the run creates.
func Open(ctx context.Context, client *kube.Client, namespace, purpose string, rights []Right) (*Fleet, error) {
	f := &Fleet{Client: client, Namespace: namespace, purpose: purpose, Run: strings.ToLower(rand.Text()[:6])}
	err := f.checkRights(ctx, append([]Right{
		{Group: "apps", Resource: "daemonsets", Verbs: []string{"get"}},
		{Resource: "nodes", Verbs: []string{"list"}, ClusterWide: true},
		{Resource: "pods", Verbs: []string{"create", "list", "delete"}},
	}, rights...))
	if err != nil {
		return nil, err
	}
	err = client.Get(ctx, f.daemonSetPath(), &f.daemonSet)
	if kube.Code(err) == http.StatusNotFound {
		return nil, fmt.Errorf("there is no DaemonSet %s in the namespace %s: give --namespace if it is elsewhere", Name, namespace)
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(f.daemonSet.Spec.Template.Spec, &f.template); err != nil {
		return nil, fmt.Errorf("read the DaemonSet: %w", err)
	}
	if f.daemon().Image == "" {
		return nil, fmt.Errorf("the DaemonSet %s/%s has no container named %[2]s", namespace, Name)
	}
	return f, nil
}

func (f *Fleet) checkRights(ctx context.Context, rights []Right) error {
	var missing []string
	for _, right := range rights {
		resource, subresource, _ := strings.Cut(right.Resource, "/")
		for _, verb := range right.Verbs {
			what := Object{"group": right.Group, "resource": resource, "subresource": subresource, "verb": verb}
			where := "cluster-wide"
			if !right.ClusterWide {
				what["namespace"], where = f.Namespace, "in "+f.Namespace
			}
			var review struct{ Status struct{ Allowed bool } }
			err := f.Client.Create(ctx, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
				Object{"spec": Object{"resourceAttributes": what}}, &review)
			if err != nil {
				return fmt.Errorf("check your rights: %w", err)
			}
			if !review.Status.Allowed {
				missing = append(missing, fmt.Sprintf("%s %s %s", verb, right.Resource, where))
			}
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("nothing was done, because your credentials lack these rights:\n  %s", strings.Join(missing, "\n  "))
	}
	return nil
}

func (f *Fleet) daemon() container {
	for _, c := range f.template.Containers {
		if c.Name == Name {
			return c
		}
	}
	return container{}
}

// Path returns the path of a core resource in the installation's namespace.
func (f *Fleet) Path(resource string) string {
	return "/api/v1/namespaces/" + url.PathEscape(f.Namespace) + "/" + resource
}

func (f *Fleet) daemonSetPath() string {
	return "/apis/apps/v1/namespaces/" + url.PathEscape(f.Namespace) + "/daemonsets/" + Name
}

// Target is a node that the DaemonSet is meant for.
type Target struct {
	Name  string
	Ready bool
}

// Nodes lists the DaemonSet's nodes, narrowed by a label selector if one is
// given.
func (f *Fleet) Nodes(ctx context.Context, selector string) ([]Target, error) {
	var terms []string
	if selector != "" {
		terms = append(terms, selector)
	}
	for key, value := range f.template.NodeSelector {
		if key != parkKey {
			terms = append(terms, key+"="+value)
		}
	}
	items, err := list[struct {
		Metadata struct{ Name string }
		Status   struct {
			Conditions []struct{ Type, Status string }
		}
	}](ctx, f.Client, "/api/v1/nodes", strings.Join(terms, ","))
	var nodes []Target
	for _, item := range items {
		node := Target{Name: item.Metadata.Name}
		for _, c := range item.Status.Conditions {
			node.Ready = node.Ready || c.Type == "Ready" && c.Status == "True"
		}
		nodes = append(nodes, node)
	}
	return nodes, err
}

func list[T any](ctx context.Context, client *kube.Client, path, selector string) ([]T, error) {
	var all []T
	query := url.Values{"labelSelector": {selector}, "limit": {"500"}}
	for {
		var page struct {
			Metadata struct{ Continue string }
			Items    []T
		}
		if err := client.Get(ctx, path+"?"+query.Encode(), &page); err != nil {
			return nil, err
		}
		all = append(all, page.Items...)
		if page.Metadata.Continue == "" {
			return all, nil
		}
		query.Set("continue", page.Metadata.Continue)
	}
}

func ignoreNotFound(err error) error {
	if kube.Code(err) == http.StatusNotFound {
		return nil
	}
	return err
}
