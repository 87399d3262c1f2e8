package spec

import (
	"net/netip"
	"slices"
)

// Identity is all that a policy can see of a pod but its addresses. Pods that are alike share one.
type Identity struct {
	Namespace string
	Labels    Labels
	Ports     []NamedPort // of containers and sidecars, sorted
}

// NamedPort is a container's port that has a name.
type NamedPort struct {
	Name     string
	Protocol Protocol
	Number   uint16
}

// Pod is a pod that has not finished and does not use the host's network.
type Pod struct {
	*Identity
	Name    string
	Addrs   []netip.Addr // empty until the kubelet has reported them
	Created int64        // Unix seconds
}

// LocalPod is a pod of this node, or one that was asked for by name or address.
type LocalPod struct {
	Pod
	UID  string // as the runtime knows it: for a static pod, the one that its mirror names
	Node string
}

// Node is what a policy can see of a Node.
type Node struct {
	Labels Labels
	Addrs  []netip.Addr // internal and external
}

// Scope says which objects a node needs, beside the policies.
type Scope struct {
	Local   bool     // Namespaces, and this node's Pods
	PodsOf  []string // the Pods of these namespaces, sorted
	AllPods bool
	Nodes   bool
}

// Covers reports whether s has all that want asks for.
func (s Scope) Covers(want Scope) bool {
	lacks := func(namespace string) bool {
		_, found := slices.BinarySearch(s.PodsOf, namespace)
		return !found
	}
	pods := s.AllPods || !want.AllPods && !slices.ContainsFunc(want.PodsOf, lacks)
	return pods && (s.Local || !want.Local) && (s.Nodes || !want.Nodes)
}

// PodChange is a Pod's arrival (Old is nil), change or end (New is nil). Old is the pointer that was handed on before.
type PodChange struct{ Old, New *Pod }

// Update is the cluster as it is now known. A list or map is the very same as in the update before unless something in it has changed.
type Update struct {
	// Listed is true once the policies of both kinds have been listed, or the API is known not to serve a kind.
	Listed bool
	// Have is the scope whose lists are complete.
	Have       Scope
	Policies   []*Policy // by tier, priority, namespace and name
	Namespaces map[string]Labels
	Nodes      []Node
	Local      []*LocalPod
	// Pods has what has happened to the Pods in scope since the last update, at most once for each.
	Pods []PodChange
	// Err is why a list or watch fails at present.
	Err error
}
