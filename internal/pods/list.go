package pods

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// Pod is a running pod's attachment.
type Pod struct {
	ContainerID string       `json:"containerID"`
	IfName      string       `json:"ifName"`
	Namespace   string       `json:"namespace,omitempty"`
	Name        string       `json:"name,omitempty"`
	HostVeth    string       `json:"hostVeth"`
	Addresses   []netip.Addr `json:"addresses"`
	HostPorts   []HostPort   `json:"hostPorts,omitempty"`
	// Shaped says that it has a bandwidth limit, in either direction.
	Shaped bool `json:"shaped,omitempty"`
}

// List returns the node's running pods, those that flannel made included, in
// the order of their addresses.
func List() ([]Pod, error) {
	n, _ := ReadSettings() // without it, the default bridge
	op, err := nodeNetwork(n).openAnyway(context.Background())
	if err != nil {
		return nil, err
	}
	defer op.close()
	s, err := op.survey(nodeLeases)
	if err != nil {
		return nil, err
	}
	recorded, err := hostport.Recorded()
	if err != nil {
		return nil, err
	}
	surveyed, exists := map[string]*port{}, map[string]bool{}
	for _, p := range s.pods {
		surveyed[p.Name] = p
	}
	for _, l := range s.links {
		exists[l.Name] = true
	}
	var pods []Pod
	for _, l := range s.links {
		if l.Kind != "veth" {
			continue
		}
		pod := Pod{HostVeth: l.Name, Shaped: l.Qdisc == "tbf"}
		if rec, ok := readRecord(l.Name); ok {
			pod.ContainerID, pod.IfName, pod.Addresses = rec.ContainerID, rec.IfName, rec.Addresses
			pod.Namespace, pod.Name = rec.Namespace, rec.Name
			pod.Shaped = pod.Shaped || rec.Limits != shaping.Limits{}
		} else if p := surveyed[l.Name]; p != nil {
			pod.ContainerID, pod.IfName, pod.Addresses = p.owner.ContainerID, p.owner.IfName, p.addresses
			pod.Shaped = pod.Shaped || exists[bridge.IFBName(l.Name)] || exists[leftovers.Pod(pod.ContainerID).IFB()]
			pod.addCached()
		} else {
			continue
		}
		if entries := recorded[l.Name]; entries != nil {
			pod.HostPorts = portsOf(entries, len(pod.Addresses))
		}
		pods = append(pods, pod)
	}
	slices.SortFunc(pods, func(a, b Pod) int {
		return cmp.Or(slices.CompareFunc(a.Addresses, b.Addresses, netip.Addr.Compare), cmp.Compare(a.HostVeth, b.HostVeth))
	})
	return pods, nil
}

// addCached fills in what the runtime remembers of the pod's ADD.
func (p *Pod) addCached() {
	cached := leftovers.Pod(p.ContainerID).Cached(p.IfName)
	p.HostPorts = cachedPorts(cached)
	p.Namespace, p.Name, _ = cachedName(cached)
}

func cachedName(cached leftovers.Cached) (namespace, name, uid string) {
	args := map[string]string{}
	for _, arg := range cached.Args {
		args[arg[0]] = arg[1]
	}
	return args["K8S_POD_NAMESPACE"], args["K8S_POD_NAME"], args["K8S_POD_UID"]
}

// RangeUsage says how full a range is.
type RangeUsage struct {
	CIDR netip.Prefix `json:"cidr"`
	Used int          `json:"used"`
	// Free stops at the largest uint64.
	Free uint64 `json:"free"`
}

// Usage counts the leases in each of the node's ranges.
func Usage(n layout.PodSettings) ([]RangeUsage, error) { return Network{PodSettings: n}.usage() }

func (n Network) usage() ([]RangeUsage, error) {
	_, pools, err := n.resolve()
	if err != nil {
		return nil, err
	}
	leased, err := n.leases().Addresses()
	if err != nil {
		return nil, err
	}
	var usage []RangeUsage
	for _, r := range slices.Concat(pools...) {
		u := RangeUsage{CIDR: r.Subnet, Free: r.Size()}
		for _, a := range leased {
			if r.Contains(a) {
				u.Used++
				u.Free--
			}
		}
		usage = append(usage, u)
	}
	return usage, nil
}

// Status returns nil if Attach could serve a pod. A full range counts against a
// standalone network only: the kubelet would turn the node NotReady and have its
// healthy pods evicted, and the daemon reports a full range in gentler ways.
// Nor does it count against a stand-in, since it does not under host-local.
func (n Network) Status() error {
	op, err := n.open(context.Background())
	if err != nil {
		return err
	}
	defer op.close()
	if l, err := op.links.LinkByName(op.bridge.Name); err == nil {
		if err := bridge.CheckKind(l); err != nil {
			return err
		}
	}
	if n.Delegate != nil {
		_, err := n.Delegate.Run("STATUS", ipam.Owner{})
		return err
	}
	if !n.Standalone || n.StandIn {
		return nil
	}
	usage, err := n.usage()
	for _, u := range usage {
		if u.Free > 0 {
			continue
		}
		s, err := op.survey(n.leases())
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(s.dead, u.CIDR.Contains) {
			return kindError{fmt.Errorf("%w in %s: all %d are held by pods", ipam.ErrExhausted, u.CIDR, u.Used), ErrUnavailable}
		}
	}
	return err
}
