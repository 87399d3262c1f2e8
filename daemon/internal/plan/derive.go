package plan

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/layout"
)

// Nodes of different versions must derive the same values: change nothing here.

// The WireGuard devices. The second exists only while a flannel peer expects
// IPv6 on a port of its own.
const (
	WireGuardName  = "k3snet-wg"
	WireGuard6Name = "k3snet6-wg"
)

// VXLANName returns the name of the device for an underlay family.
func VXLANName(f inet.Family, vni int) string {
	name := [2]string{"k3snet.", "k3snet6."}[f] + strconv.Itoa(vni)
	// A link's name has 15 characters at most; the largest VNIs need more.
	return name[:min(len(name), 15)]
}

var tunnelName = regexp.MustCompile(`^k3snet6?(\.[0-9]+|-wg)$`)

// IsTunnel reports whether a link's name or alias is that of a tunnel of ours.
func IsTunnel(name string) bool { return tunnelName.MatchString(name) }

// underlays says which families carry a node's pods: a pod family's own if the
// node has an address in it, else the other.
func underlays(podCIDRs []netip.Prefix, public inet.Pair) (used [2]bool) {
	for _, r := range podCIDRs {
		f := inet.FamilyOf(r.Addr())
		if !public[f].IsValid() {
			f = f.Other()
		}
		used[f] = true
	}
	return used
}

// derivedMAC returns that of a node's VXLAN device for an underlay family.
func derivedMAC(podCIDRs []netip.Prefix, f inet.Family) inet.MAC {
	sum := digest(slices.MinFunc(podCIDRs, netip.Prefix.Compare), byte(f))
	mac := inet.MAC(sum[:6])
	mac[0] = mac[0]&^1 | 2 // unicast, locally administered
	return mac
}

func digest(p netip.Prefix, purpose byte) [32]byte {
	a := p.Addr().As16()
	return sha256.Sum256(append(a[:], byte(p.Bits()), purpose))
}

// Metric returns the metric of the route to a podCIDR. The kernel keeps IPv4
// next hops in a hash table keyed on device and metric but not gateway, so
// with one metric for all, adding n routes takes n² steps.
func Metric(p netip.Prefix) uint32 {
	sum := digest(p, 'm')
	return 2000 + binary.BigEndian.Uint32(sum[:])%(1<<20)
}

const (
	// probeMetric is added for the direct route that only probes take.
	probeMetric = 1 << 21
	// LastResortMetric is that of routes which reject what no other takes.
	LastResortMetric = 1 << 30
	// DeadEndMetric is that of the routes just ahead of those: see deadEnd.
	DeadEndMetric = LastResortMetric - 1
)

// standIns holds the link-local addresses that StandIn derives.
var standIns = netip.MustParsePrefix("fe80::6b33:736e:0:0/96")

// StandIn returns the IPv6 link-local address that a node with only an IPv4
// address puts on its uplink, since an IPv6 route needs an IPv6 gateway.
func StandIn(v4 netip.Addr) netip.Addr {
	a := standIns.Addr().As16()
	copy(a[12:], v4.AsSlice())
	return netip.AddrFrom16(a)
}

// IsStandIn reports whether a is one of StandIn's.
func IsStandIn(a netip.Addr) bool { return standIns.Contains(a) }

// CarriesPods tells, by name and alias, the links that can never be the uplink.
func CarriesPods(bridge, name, alias string) bool {
	return name == bridge || name == layout.ProbeLink || IsTunnel(name) || IsTunnel(alias) || flannel.IsDevice(name)
}
