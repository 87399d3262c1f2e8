// Package overview is "kubectl k3snet status": it asks every node's daemon, and
// says what is wrong with the cluster by its causes. Only this file does I/O.
package overview

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/cli/fleet"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/internal/flannel"
)

// Scope says which nodes are asked, and how.
type Scope struct {
	// Names and Selector each narrow the nodes, unless they are empty.
	Names    []string
	Selector string
	// Patience is for one command on one node.
	Patience time.Duration
	// Progress is stderr.
	Progress io.Writer
}

// ErrNoSuchNode means that a Scope names a node that is not there, or selects none.
var ErrNoSuchNode = errors.New("there is no such node")

// Survey asks the nodes.
func Survey(ctx context.Context, c *remote.Cluster, scope Scope) (Report, error) {
	// Those out of scope are still the others' peers.
	all, err := kube.List[kube.NodeObject](ctx, c.API, kube.NodesPath, nil)
	if err != nil {
		return Report{}, fmt.Errorf("listing the Nodes: %w", err)
	}
	objects, err := scope.choose(all)
	if err != nil {
		return Report{}, err
	}
	c.Forget()
	pods, err := c.Pods(ctx)
	if err != nil {
		return Report{}, err
	}
	var daemonSet *kube.DaemonSet
	err = c.API.Get(ctx, kube.DaemonSetPath(c.Namespace, remote.Name), &daemonSet)
	if err != nil && !kube.Refused(err) && kube.Code(err) != http.StatusNotFound {
		return Report{}, err
	}
	leftOut := map[string]bool{}
	for _, object := range all {
		if _, hasPod := pods[object.Name]; !hasPod && whyLeftOut(object, daemonSet) != "" {
			leftOut[object.Name] = true
		}
	}
	progress := terminal.StartProgress(scope.Progress, "Asking the nodes", len(objects))
	defer progress.End()
	nodes := remote.Each(objects, func(object kube.NodeObject) Node {
		defer progress.Step()
		if leftOut[object.Name] {
			return Node{Name: object.Name, State: NoPod, Note: whyLeftOut(object, daemonSet)}
		}
		n := scope.ask(ctx, c, object, pods[object.Name])
		if n.Status != nil {
			n.Status.StopWaitingFor(leftOut)
		}
		return n
	})
	// The other nodes' pods are no concern of a narrowed survey.
	if len(scope.Names) > 0 || scope.Selector != "" {
		daemonSet = nil
	}
	report := Summarise(nodes, daemonSet)
	report.LeftOut = leftOut
	return report, context.Cause(ctx)
}

func (s Scope) choose(all []kube.NodeObject) ([]kube.NodeObject, error) {
	selector, err := labels.Parse(s.Selector)
	if err != nil {
		return nil, fmt.Errorf("%w: --selector: %w", ErrNoSuchNode, err)
	}
	objects := slices.DeleteFunc(slices.Clone(all), func(o kube.NodeObject) bool { return !selector.Matches(labels.Set(o.Labels)) })
	for _, name := range s.Names {
		if !slices.ContainsFunc(objects, func(o kube.NodeObject) bool { return o.Name == name }) {
			return nil, fmt.Errorf("%w: %q; kubectl get nodes lists them", ErrNoSuchNode, name)
		}
	}
	if len(objects) == 0 && s.Selector != "" {
		return nil, fmt.Errorf("%w: none has the labels %s", ErrNoSuchNode, s.Selector)
	}
	return slices.DeleteFunc(objects, func(o kube.NodeObject) bool { return len(s.Names) > 0 && !slices.Contains(s.Names, o.Name) }), nil
}

// whyLeftOut says why a node is meant to be without k3snet, if it is. daemonSet may be nil.
func whyLeftOut(object kube.NodeObject, daemonSet *kube.DaemonSet) (why string) {
	switch system := object.Labels["kubernetes.io/os"]; {
	case isOurs(object), isFlannels(object):
		return ""
	case system != "" && system != "linux":
		why = "k3snet does not run on " + system
	case daemonSet != nil && !fleet.Admits(daemonSet.Spec.Template.Spec, object):
		why = "the DaemonSet's nodeSelector or affinity leaves it out"
	default:
		return ""
	}
	if !object.Ready() {
		why += "; the Node is NotReady"
	}
	return why
}

func isOurs(object kube.NodeObject) bool { return object.Annotations[cluster.NodeAnnotation] != "" }

func isFlannels(object kube.NodeObject) bool {
	return !isOurs(object) && slices.ContainsFunc(slices.Collect(maps.Keys(object.Annotations)), func(key string) bool {
		return strings.HasSuffix(key, flannel.ManagerKey)
	})
}

// Run runs a command on one node, within the scope's patience.
func (s Scope) Run(ctx context.Context, c *remote.Cluster, node string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.Patience, fmt.Errorf("no answer within %s", s.Patience))
	defer cancel()
	return c.Run(ctx, node, args...)
}

func (s Scope) ask(ctx context.Context, c *remote.Cluster, object kube.NodeObject, pod kube.Pod) Node {
	n := Node{Name: object.Name, Pod: pod.Name}
	kubelet := kube.Condition{Status: "Unknown", Message: "its kubelet has never reported"}
	if i := slices.IndexFunc(object.Status.Conditions, func(c kube.Condition) bool { return c.Type == "Ready" }); i >= 0 {
		kubelet = object.Status.Conditions[i]
	}
	if !object.Ready() {
		n.NotReady = "the Node is NotReady: " + strings.TrimSuffix(kubelet.Message, ".")
	}
	// The way into a pod leads through its kubelet.
	if kubelet.Status == "Unknown" {
		n.State, n.Note = Down, n.NotReady
		return n
	}
	var err error
	n.Status, err = s.status(ctx, c, n.Name)
	ours, flannels := isOurs(object), isFlannels(object)
	switch noPod := errors.Is(err, remote.ErrNoPod); {
	case err == nil && flannels:
		n.State = Flannel
	case err == nil:
	case noPod && flannels:
		n.State, n.Note = Flannel, "the Node is flannel's, and k3snet has no pod there"
	case noPod && ours:
		n.State, n.Note = NoPod, "k3snet has set it up but has no pod there, as under a host install: run k3snet-daemon status on the node"
	case noPod:
		n.State, n.Note = Missing, "k3snet has no pod there, and has never run there"
	case errors.Is(err, remote.ErrNotRunning):
		n.State, n.Note = Stopped, err.Error()
	case errors.Is(err, remote.ErrMayNotExec):
		readiness := map[bool]string{true: "ready", false: "not ready"}[pod.Ready()]
		n.State, n.Note = Forbidden, remote.ErrMayNotExec.Error()+"; the pod is "+readiness
	default:
		n.State, n.Note = Silent, "the daemon could not be asked: "+err.Error()
	}
	return n
}

func (s Scope) status(ctx context.Context, c *remote.Cluster, node string) (*brief.Status, error) {
	answer, err := s.Run(ctx, c, node, "status", "--brief")
	if errors.Is(err, remote.ErrTooOld) {
		if answer, err = s.Run(ctx, c, node, "status", "--output=json"); err == nil {
			return brief.Of(answer)
		}
	}
	if err != nil {
		return nil, err
	}
	var status brief.Status
	if err := json.Unmarshal(answer, &status); err != nil {
		return nil, err
	}
	return &status, nil
}
