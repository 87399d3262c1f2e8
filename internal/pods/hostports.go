package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/hostport"
)

// maxHostPorts bounds one pod's host ports.
const maxHostPorts = 4096

// HostPort forwards a port of the node to a pod.
type HostPort struct {
	// Protocol is tcp, udp or sctp.
	Protocol string `json:"protocol"`
	// HostIP is unset for both families. 0.0.0.0 and :: choose one.
	HostIP        netip.Addr `json:"hostIP,omitzero"`
	HostPort      uint16     `json:"hostPort"`
	ContainerPort uint16     `json:"containerPort"`
}

func (p HostPort) String() string {
	if p.HostIP.IsValid() {
		return fmt.Sprintf("%s->%d/%s", netip.AddrPortFrom(p.HostIP, p.HostPort), p.ContainerPort, p.Protocol)
	}
	return fmt.Sprintf("%d->%d/%s", p.HostPort, p.ContainerPort, p.Protocol)
}

// HostPortPackets counts the connections that reached a host port on loopback,
// and on an address other than the primary ones. The counts start again when
// the rules are rebuilt.
func HostPortPackets(n layout.PodSettings) (loopback, nonPrimary uint64, err error) {
	op, err := nodeNetwork(n).openAnyway(context.Background())
	if err != nil {
		return 0, 0, err
	}
	defer op.close()
	return op.ports.Packets(op.ctx)
}

func (op *operation) validateHostPorts(ports []HostPort) error {
	if len(ports) > maxHostPorts {
		return invalidf("%d host ports are more than the limit of %d for one pod", len(ports), maxHostPorts)
	}
	for _, p := range ports {
		switch ip := p.HostIP; {
		case hostport.Protocols[p.Protocol] == 0:
			return invalidf("host port %d: protocol %.20q is not tcp, udp or sctp", p.HostPort, p.Protocol)
		case p.HostPort == 0 || p.ContainerPort == 0:
			return invalidf("host port %s: both ports must be between 1 and 65535", p)
		case ip.Zone() != "" || ip.Is4In6() || ip.IsMulticast():
			return invalidf("host port %s: hostIP must be a plain unicast address", p)
		case ip.IsLoopback() && ip.Is6():
			return invalidf("host port %s: the kernel cannot forward from ::1; use 127.0.0.1", p)
		case ip.IsLoopback() && !op.HostPortLoopback:
			return invalidf("host port %s: host ports on loopback are turned off; set hostPortLoopback", p)
		}
	}
	return nil
}

// entriesFor spells the ports out for each of the pod's addresses. A hostIP of a
// family that the pod lacks gives none, so that one manifest suits all clusters.
// Of two for one address and port the first holds, as under portmap.
func entriesFor(veth string, ports []HostPort, addresses []netip.Addr) []hostport.Entry {
	var entries []hostport.Entry
	seen := map[hostport.Entry]bool{}
	for _, p := range ports {
		for _, a := range addresses {
			ip := cmp.Or(p.HostIP, bridge.DefaultRoute(a).Addr())
			e := hostport.Entry{Owner: veth, Protocol: p.Protocol}
			e.Host = netip.AddrPortFrom(ip, p.HostPort)
			if ip.Is4() == a.Is4() && !seen[e] {
				seen[e] = true
				e.Pod = netip.AddrPortFrom(a, p.ContainerPort)
				entries = append(entries, e)
			}
		}
	}
	return entries
}

// portsOf is the inverse of entriesFor.
func portsOf(entries []hostport.Entry, families int) []HostPort {
	var ports []HostPort
	anywhere := map[HostPort]int{}
	for _, e := range entries {
		if e.Host.Addr().IsUnspecified() {
			anywhere[HostPort{Protocol: e.Protocol, HostPort: e.Host.Port(), ContainerPort: e.Pod.Port()}]++
		}
	}
	for _, e := range entries {
		p := HostPort{Protocol: e.Protocol, HostPort: e.Host.Port(), ContainerPort: e.Pod.Port()}
		if !e.Host.Addr().IsUnspecified() || anywhere[p] < families {
			p.HostIP = e.Host.Addr()
		}
		ports = append(ports, p)
	}
	slices.SortFunc(ports, func(a, b HostPort) int {
		return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP))
	})
	return slices.Compact(ports)
}

// cachedPorts returns the host ports of a pod that flannel made.
func cachedPorts(c leftovers.Cached) []HostPort {
	var ports []HostPort
	for _, m := range c.CapabilityArgs.PortMappings {
		ip, _ := netip.ParseAddr(m.HostIP)
		ports = append(ports, HostPort{cmp.Or(strings.ToLower(m.Protocol), "tcp"), ip, m.HostPort, m.ContainerPort})
	}
	return ports
}

func (op *operation) addHostPorts(entries []hostport.Entry) error {
	err := op.clashWithFlannel(entries)
	if err == nil {
		err = op.ports.Add(op.ctx, op.portSettings(), entries)
	}
	if clash := (*hostport.ClashError)(nil); errors.As(err, &clash) {
		if r, ok := readRecord(clash.Held.Owner); ok && r.Name != "" {
			err = fmt.Errorf("%w (%s/%s)", err, r.Namespace, r.Name)
		} else if ok {
			err = fmt.Errorf("%w (container %s)", err, r.ContainerID)
		}
		return kindError{err, ErrUnavailable}
	}
	return err
}

// clashWithFlannel looks among portmap's rules, which would win over ours. Those
// of a dead pod are removed.
func (op *operation) clashWithFlannel(entries []hostport.Entry) error {
	for _, pod := range leftovers.Pods() {
		theirs := entriesFor("", cachedPorts(pod.Cached("eth0")), []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()})
		wanted, held, clash := hostport.Clash(entries, theirs)
		if a := (Attachment{string(pod), "eth0"}); !clash || op.links.MayExist(a.veth()) {
			continue
		}
		s, err := op.survey(nodeLeases)
		if err != nil {
			return err
		}
		for address, owner := range s.leases {
			if owner.ContainerID == string(pod) && !slices.Contains(s.dead, address) {
				held.Pod = netip.AddrPortFrom(address, held.Pod.Port())
				return &hostport.ClashError{Wanted: wanted, Held: held}
			}
		}
		if err := pod.Remove(op.ctx, op.links, op.nft, true); err != nil {
			return err
		}
	}
	return nil
}
