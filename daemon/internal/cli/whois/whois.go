// Package whois says which pod, Service or node has an address.
package whois

import (
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// Kind is the sort of object that has an address.
type Kind string

// The kinds.
const (
	IsPod     Kind = "pod"
	IsService Kind = "service"
	IsNode    Kind = "node"
)

// Party is an address, and whose it is. One that is in a node's range, and is not known otherwise, has only a Node.
type Party struct {
	Address   netip.Addr `json:"address,omitzero"`
	Kind      Kind       `json:"kind,omitempty"`
	Namespace string     `json:"namespace,omitempty"`
	Name      string     `json:"name,omitempty"`
	Node      string     `json:"node,omitempty"`
}

// Title is like "pod shop/db", or empty.
func (p Party) Title() string {
	return strings.TrimSpace(string(p.Kind) + " " + strings.TrimPrefix(p.Namespace+"/"+p.Name, "/"))
}

// Port is a container's, a Service's or an endpoint's.
type Port struct {
	Name, Protocol                string
	Port, ContainerPort, NodePort uint16
}

// Serves reports whether the port is of a protocol, in any case.
func (p Port) Serves(protocol string) bool { return strings.EqualFold(p.Protocol, protocol) }

// Pod has what tells where a pod is.
type Pod struct {
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		NodeName    string
		HostNetwork bool
		Containers  []struct{ Ports []Port }
	}
	Status struct {
		Phase  string
		PodIPs []struct{ IP netip.Addr }
	}
}

// Addresses returns none for a pod that has ended, since another may have them now.
func (p Pod) Addresses() (addrs []netip.Addr) {
	for _, a := range p.Status.PodIPs {
		if p.Status.Phase != "Succeeded" && p.Status.Phase != "Failed" {
			addrs = append(addrs, a.IP)
		}
	}
	return addrs
}

// Party returns the pod with one of its addresses.
func (p Pod) Party(a netip.Addr) Party {
	return Party{a, IsPod, p.Metadata.Namespace, p.Metadata.Name, p.Spec.NodeName}
}

// Service has what tells where a Service answers.
type Service struct {
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		ExternalName            string
		ClusterIPs, ExternalIPs []string
		Ports                   []Port
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP string } }
	}
}

// Addresses leaves out what is none, such as the "None" of a headless Service.
func Addresses(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		if a, err := netip.ParseAddr(text); err == nil {
			addrs = append(addrs, a)
		}
	}
	return addrs
}

// Party returns the Service with one of its addresses.
func (s Service) Party(a netip.Addr) Party {
	return Party{Address: a, Kind: IsService, Namespace: s.Metadata.Namespace, Name: s.Metadata.Name}
}

// Directory knows what has been added or loaded.
type Directory struct {
	api     *kube.Client
	parties map[netip.Addr]Party
	// ranges has the nodes by their podCIDRs, and is nil until they are loaded.
	ranges map[netip.Prefix]string
	// services has them by their addresses. Under the zero address are those with a node port.
	services map[netip.Addr][]*Service
}

// New returns an empty one.
func New(api *kube.Client) *Directory { return &Directory{api: api, parties: map[netip.Addr]Party{}} }

// Add notes a party.
func (d *Directory) Add(p Party) { d.parties[p.Address] = p }

// At returns who has an address.
func (d *Directory) At(a netip.Addr) Party {
	if p, known := d.parties[a]; known {
		return p
	}
	if services := d.services[a]; a.IsValid() && len(services) > 0 {
		return services[0].Party(a)
	}
	for bits := a.BitLen(); bits > 0; bits-- {
		if node, found := d.ranges[netip.PrefixFrom(a, bits).Masked()]; found {
			return Party{Address: a, Node: node}
		}
	}
	return Party{Address: a}
}

// ServiceAt returns the Service that answers at an address and port, and which of its ports that is.
func (d *Directory) ServiceAt(a netip.AddrPort, protocol string) (*Service, Port) {
	onNode := d.At(a.Addr()).Kind == IsNode
	for _, s := range slices.Concat(d.services[a.Addr()], d.services[netip.Addr{}]) {
		for _, p := range s.Spec.Ports {
			direct := p.Port == a.Port() && slices.Contains(d.services[a.Addr()], s)
			if p.Serves(protocol) && a.Port() != 0 && (direct || onNode && p.NodePort == a.Port()) {
				return s, p
			}
		}
	}
	return nil, Port{}
}

// LoadPods adds and returns the pods that a field selector picks, or all. Those in a host's network are left out.
func (d *Directory) LoadPods(ctx context.Context, fields string) ([]Pod, error) {
	pods, err := kube.List[Pod](ctx, d.api, "/api/v1/pods", url.Values{"fieldSelector": {fields}})
	if err != nil {
		return nil, fmt.Errorf("listing pods: %w", err)
	}
	pods = slices.DeleteFunc(pods, func(p Pod) bool { return p.Spec.HostNetwork })
	for _, p := range pods {
		for _, a := range p.Addresses() {
			d.Add(p.Party(a))
		}
	}
	return pods, nil
}

// LoadServices reads all of them anew.
func (d *Directory) LoadServices(ctx context.Context) error {
	services, err := kube.List[*Service](ctx, d.api, "/api/v1/services", nil)
	if err != nil {
		return fmt.Errorf("listing Services: %w", err)
	}
	d.services = map[netip.Addr][]*Service{}
	for _, s := range services {
		addrs := Addresses(slices.Concat(s.Spec.ClusterIPs, s.Spec.ExternalIPs)...)
		for _, ingress := range s.Status.LoadBalancer.Ingress {
			addrs = append(addrs, Addresses(ingress.IP)...)
		}
		if slices.ContainsFunc(s.Spec.Ports, func(p Port) bool { return p.NodePort != 0 }) {
			addrs = append(addrs, netip.Addr{})
		}
		for _, a := range addrs {
			d.services[a] = append(d.services[a], s)
		}
	}
	return nil
}

// LoadNodes adds the nodes' addresses and ranges, once.
func (d *Directory) LoadNodes(ctx context.Context) error {
	if d.ranges != nil {
		return nil
	}
	nodes, err := kube.List[struct {
		Metadata struct{ Name string }
		Spec     struct{ PodCIDRs []netip.Prefix }
		Status   struct{ Addresses []struct{ Address string } }
	}](ctx, d.api, kube.NodesPath, nil)
	if err != nil {
		return fmt.Errorf("listing Nodes: %w", err)
	}
	d.ranges = map[netip.Prefix]string{}
	for _, n := range nodes {
		var own []netip.Addr
		for _, a := range n.Status.Addresses {
			own = append(own, Addresses(a.Address)...)
		}
		for _, r := range n.Spec.PodCIDRs {
			// A range starts with the addresses of the node's tunnel and bridge.
			r = r.Masked()
			d.ranges[r], own = n.Metadata.Name, append(own, r.Addr(), r.Addr().Next())
		}
		for _, a := range own {
			d.Add(Party{Address: a, Kind: IsNode, Name: n.Metadata.Name, Node: n.Metadata.Name})
		}
	}
	return nil
}
