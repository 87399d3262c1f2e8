package kube

import (
	"encoding/json"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// These types hold the fields that the commands read. Those of k8s.io/api would
// add a sixth to the daemon's code.

// Object is a Kubernetes object, or part of one, on its way to the API.
type Object = map[string]any

// Meta is an object's metadata.
type Meta struct {
	Name, Namespace     string
	Labels, Annotations map[string]string
	Generation          int64
	DeletionTimestamp   string
	OwnerReferences     []struct {
		Kind, Name string
		Controller bool
	}
}

func (m Meta) String() string { return strings.TrimPrefix(m.Namespace+"/"+m.Name, "/") }

// Condition is one of a Node's or a Pod's.
type Condition struct{ Type, Status, Message string }

func ready(conditions []Condition) bool {
	return slices.ContainsFunc(conditions, func(c Condition) bool { return c.Type == "Ready" && c.Status == "True" })
}

// NodeObject is a Node as the commands see it.
type NodeObject struct {
	Meta   `json:"metadata"`
	Status struct {
		Conditions []Condition
		Addresses  []struct{ Type, Address string }
	}
}

// Ready reports whether the kubelet says so.
func (n NodeObject) Ready() bool { return ready(n.Status.Conditions) }

// Pod is a pod.
type Pod struct {
	Meta `json:"metadata"`
	Spec struct {
		NodeName    string
		HostNetwork bool
	}
	Status struct {
		Phase, Message string
		Conditions     []Condition
		PodIPs         []struct{ IP netip.Addr }
		// The statuses of the containers, and of those that run before them.
		ContainerStatuses, InitContainerStatuses []ContainerStatus
	}
}

// ContainerStatus is one of a Pod's.
type ContainerStatus struct {
	Name             string
	RestartCount     int
	State, LastState struct {
		Running             *struct{}
		Waiting, Terminated *struct {
			Reason, Message string
			ExitCode        int
		}
	}
}

// Deleting reports whether the pod has been told to stop.
func (p Pod) Deleting() bool { return p.DeletionTimestamp != "" }

// Ready reports whether the pod serves, and is meant to go on.
func (p Pod) Ready() bool { return !p.Deleting() && ready(p.Status.Conditions) }

// Ended reports whether the pod has run its course.
func (p Pod) Ended() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// Message returns the pod's last words, or why it has not started.
func (p Pod) Message() string {
	for _, c := range p.Status.ContainerStatuses {
		if s := c.State.Terminated; s != nil && s.Message != "" {
			return strings.TrimSpace(s.Message)
		}
		if s := c.State.Waiting; s != nil {
			return strings.TrimSpace(s.Reason + " " + s.Message)
		}
	}
	return strings.TrimSpace(p.Status.Phase + " " + p.Status.Message)
}

// DaemonSet is a DaemonSet.
type DaemonSet struct {
	Meta `json:"metadata"`
	Spec struct {
		Selector *metav1.LabelSelector
		Template struct {
			Meta `json:"metadata"`
			Spec PodSpec
		}
		UpdateStrategy json.RawMessage
	}
	Status struct {
		ObservedGeneration                                          int64
		DesiredNumberScheduled, UpdatedNumberScheduled, NumberReady int
	}
}

// PodSpec is that of a DaemonSet's template.
type PodSpec struct {
	NodeSelector     map[string]string
	ImagePullSecrets []Object
	Containers       []Container
	Volumes          []Volume
	Affinity         struct {
		NodeAffinity struct {
			Required struct{ NodeSelectorTerms []NodeSelectorTerm } `json:"requiredDuringSchedulingIgnoredDuringExecution"`
		}
	}
}

// NodeSelectorTerm matches the nodes that meet all of its requirements.
type NodeSelectorTerm struct{ MatchExpressions, MatchFields []Requirement }

// Requirement is one on a label or a field.
type Requirement struct {
	Key, Operator string
	Values        []string
}

// Container is one of a PodSpec's.
type Container struct {
	Name, Image, ImagePullPolicy string
	Command, Args                []string
	EnvFrom                      []Object
	Env                          []struct {
		Name, Value string
		ValueFrom   Object
	}
	VolumeMounts []struct{ Name, MountPath, SubPath string }
}

// Volume is one of a PodSpec's.
type Volume struct {
	Name      string
	HostPath  struct{ Path string }
	ConfigMap *struct {
		Name  string
		Items []struct{ Key, Path string }
	}
}

// ConfigMap is a ConfigMap.
type ConfigMap struct {
	Meta `json:"metadata"`
	Data map[string]string
}

// NodesPath is the collection of Nodes.
const NodesPath = "/api/v1/nodes"

// NodePath returns the path of a Node.
func NodePath(name string) string { return NodesPath + "/" + url.PathEscape(name) }

// Path returns the path of a core resource in a namespace, or with a name that
// of one of its objects.
func Path(namespace, resource string, name ...string) string {
	path := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/" + resource
	for _, part := range name {
		path += "/" + url.PathEscape(part)
	}
	return path
}

// DaemonSetPath returns the path of a DaemonSet.
func DaemonSetPath(namespace, name string) string {
	return "/apis/apps/v1/namespaces/" + url.PathEscape(namespace) + "/daemonsets/" + url.PathEscape(name)
}
