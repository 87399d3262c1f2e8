package fence

import (
	"encoding/json"
	"slices"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
)

const noticeVersion = 1

// Notice tells the plugin which pods it may open by itself. It exists while policies do.
type Notice struct {
	Version int `json:"version"`
	// Pods are free in the namespaces of Except if Closed is set, and otherwise in all others.
	Closed bool     `json:"closed"`
	Except []string `json:"except,omitempty"`
	// Routers are the namespaces whose pods may send as anyone.
	Routers []string `json:"routers,omitempty"`
}

// Frees reports whether no policy can select a pod of the namespace. A container with none is not Kubernetes'.
func (n Notice) Frees(namespace string) bool {
	return namespace == "" || slices.Contains(n.Except, namespace) == n.Closed
}

// Write replaces the file, unless it says the same already.
func (n Notice) Write() (changed bool, err error) {
	n.Version = noticeVersion
	data, err := json.Marshal(n)
	if err != nil {
		return false, err
	}
	return files.Ensure(layout.PolicyFile, data, 0o600)
}

// readNotice takes a file that it cannot understand for one that frees nobody.
func readNotice() (n Notice, exists bool) {
	if !files.Exists(layout.PolicyFile) {
		return n, false
	}
	if !files.ReadJSON(layout.PolicyFile, &n) || n.Version != noticeVersion {
		return Notice{Closed: true}, true
	}
	return n, true
}
