// Package podnet manages the pods of one node: the bridge, each pod's veth pair,
// its addresses, host ports and bandwidth limits.
//
// The CNI plugin works through a [Network]. Any number of processes may do so at
// once, beside the daemon. Whether a pod lives is decided by the kernel alone: it
// does while its veth exists.
package podnet

import (
	"net/netip"

	"k3snet.io/k3snet/internal/pods"
)

type (
	// Range is a subnet, with optional bounds and gateway.
	Range = pods.Range
	// Attachment identifies one interface of one container.
	Attachment = pods.Attachment
	// Request is what the runtime asks for.
	Request = pods.Request
	// HostPort forwards a port of the node to a pod.
	HostPort = pods.HostPort
	// Bandwidth holds a pod's limits, in bits and bits a second. Ingress is towards
	// the pod. Zero is unset.
	Bandwidth = pods.Bandwidth
	// Result describes an attachment.
	Result = pods.Result
	// Interface is a link.
	Interface = pods.Interface
	// Address is a pod's address with its subnet's length, and its gateway.
	Address = pods.Address
	// Route is a route inside the pod.
	Route = pods.Route
	// Pod is a running pod's attachment.
	Pod = pods.Pod
	// RangeUsage says how full a range is.
	RangeUsage = pods.RangeUsage
)

// The kinds of error, for errors.Is.
var (
	// ErrInvalid means that the configuration or the request cannot be met.
	ErrInvalid = pods.ErrInvalid
	// ErrNetNS means that the request's network namespace cannot be used.
	ErrNetNS = pods.ErrNetNS
	// ErrUnavailable means that an address, a host port or a lock is taken, so
	// that the same request may succeed later.
	ErrUnavailable = pods.ErrUnavailable
	// ErrNoBridgeNetfilter means that Services will fail between pods of this node.
	ErrNoBridgeNetfilter = pods.ErrNoBridgeNetfilter
)

// Network is a CNI network. Its methods are the plugin's verbs. Detach and
// Collect leave child processes behind, so they suit short-lived callers only.
type Network struct {
	Node
	Name string
	// Standalone says that the ranges are the network's own, not the daemon's.
	// Leases then live in DataDir/Name, and Attach turns on forwarding.
	Standalone bool
	DataDir    string
	// Ranges, if there are any, stand in for PodCIDRs.
	Ranges []Range
}

func (n Network) inner() pods.Network {
	return pods.Network{
		PodSettings: n.settings(), Name: n.Name, Standalone: n.Standalone, DataDir: n.DataDir, Ranges: n.Ranges,
	}
}

// Validate reports what is wrong with the network's settings.
func (n Network) Validate() error { return n.inner().Validate() }

// Attach connects a pod. When it succeeds the first packet gets through, and
// when it fails it leaves nothing of the pod.
func (n Network) Attach(req Request) (Result, error) {
	made, err := n.inner().Attach(req)
	return made.Result, err
}

// Detach removes all there is of an attachment, also of one that flannel made.
// It can be repeated, and needs neither the pod's namespace nor any saved state.
func (n Network) Detach(a Attachment) error { return n.inner().Detach(a) }

// Check compares an attachment with the request, the network's settings and
// the parts of want that are set. It returns the differences, and changes nothing.
func (n Network) Check(req Request, want Result) (faults []string, err error) {
	return n.inner().Check(req, want)
}

// Collect detaches everything in the network but the valid attachments, and
// carries on past errors. If valid is nil it frees only what dead pods left.
func (n Network) Collect(valid []Attachment) error { return n.inner().Collect(valid) }

// Status returns nil if Attach could serve a pod. A full range counts against a
// standalone network only.
func (n Network) Status() error { return n.inner().Status() }

// List returns the node's running pods, those that flannel made included, in
// the order of their addresses.
func List() ([]Pod, error) { return pods.List() }

// Usage counts the leases in each of the node's ranges.
func Usage(n Node) ([]RangeUsage, error) { return pods.Usage(n.settings()) }

// SetLoopback raises or lowers lo in a pod, as the loopback plugin does.
func SetLoopback(netns string, up bool) error { return pods.SetLoopback(netns, up) }

// Loopback reports whether lo is up in a pod, and its addresses.
func Loopback(netns string) (up bool, addresses []netip.Prefix, err error) {
	return pods.Loopback(netns)
}
