package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// ErrNoPodCIDR means that the node has not been given a podCIDR yet.
var ErrNoPodCIDR = errors.New("waiting for a podCIDR")

// ErrMisconfigured marks errors that only another configuration can mend.
var ErrMisconfigured = errors.New("the configuration does not fit this node")

// OwnRanges returns the node's podCIDRs in the families in use, IPv4 first.
func OwnRanges(cfg *config.Config, self *Node) ([]netip.Prefix, error) {
	given, allocated := sorted(cfg.Node.PodCIDRs), sorted(self.PodCIDRs)
	ranges := allocated
	if len(given) > 0 {
		if len(allocated) > 0 && !slices.Equal(given, allocated) {
			return nil, fmt.Errorf("%w: --pod-cidr is %v but node %s has podCIDRs %v; remove the flag", ErrMisconfigured, given, self.Name, allocated)
		}
		ranges = given
	}
	if len(ranges) == 0 {
		return nil, fmt.Errorf("%w: node %s has none", ErrNoPodCIDR, self.Name)
	}
	used := inUse(cfg, ranges)
	if len(used) == 0 {
		return nil, fmt.Errorf("%w: node %s has podCIDRs %v, but their IP family is turned off", ErrMisconfigured, self.Name, ranges)
	}
	return used, nil
}

func sorted(ranges []netip.Prefix) []netip.Prefix {
	return slices.SortedFunc(slices.Values(ranges), netip.Prefix.Compare)
}

func inUse(cfg *config.Config, ranges []netip.Prefix) []netip.Prefix {
	off := func(p netip.Prefix) bool { return !cfg.Families.For(p.Addr()) }
	if !slices.ContainsFunc(ranges, off) {
		return ranges
	}
	return slices.DeleteFunc(slices.Clone(ranges), off)
}

func checkOwnRanges(in Input, podCIDRs []netip.Prefix) error {
	for _, r := range slices.Concat(podCIDRs, in.Config.ClusterCIDRs) {
		if r.Contains(in.APIServer) {
			return fmt.Errorf("%w: the pod range %s covers the API server's address %s; narrow it to what pods use", ErrMisconfigured, r, in.APIServer)
		}
		for _, network := range in.Uplink.Networks {
			if r.Overlaps(network) {
				return fmt.Errorf("%w: the pod range %s overlaps the node's own network %s; give the pods another range", ErrMisconfigured, r, network)
			}
		}
	}
	if problem := checkRanges(in, podCIDRs); problem != "" {
		return fmt.Errorf("%w: this node's %s", ErrMisconfigured, problem)
	}
	return nil
}

// paths lists what a configuration accepts, the most wanted first. Those after
// the first keep the cluster connected while its backend is being changed.
func paths(cfg *config.Config) (accepted []Path, backendType string) {
	switch cfg.Backend {
	case config.BackendHostGW:
		return []Path{Direct, External}, "host-gw"
	case config.BackendExternal:
		return []Path{External}, ""
	case config.BackendAuto:
		return []Path{VXLAN, Direct, External, Probed}, "vxlan"
	case config.BackendWireGuard:
		if cfg.WireGuard.Encryption == config.EncryptionPreferred {
			return []Path{WireGuard, VXLAN, Direct, External}, "wireguard"
		}
		return []Path{WireGuard}, "wireguard"
	}
	if cfg.VXLAN.DirectRouting {
		return []Path{Direct, VXLAN, External}, "vxlan"
	}
	return []Path{VXLAN, Direct, External}, "vxlan"
}

func ownOffer(in Input, podCIDRs []netip.Prefix) (Offer, error) {
	cfg, up := in.Config, in.Uplink
	if in.Self.Own.Problem != "" {
		return Offer{}, errors.New(in.Self.Own.Problem)
	}
	o := Offer{Local: up.Local, MTU: cmp.Or(cfg.UnderlayMTU, up.MTU), PodCIDRs: podCIDRs}
	o.Paths, o.BackendType = paths(cfg)
	if len(up.OnLink) <= MaxOnLink {
		o.OnLink = up.OnLink
	}
	if up.Links[inet.IPv4].StrictRP && rangeOf(podCIDRs, inet.IPv4).IsValid() {
		o.Paths = slices.DeleteFunc(o.Paths, func(p Path) bool { return p == Probed })
	}

	var external inet.Pair
	if cfg.ExternalIP {
		external = inet.PairOf(in.Self.External...)
	}
	for _, f := range inet.Families {
		// Peers that read a nodes file know only the addresses in it.
		if in.Self.Listed && !in.Self.Offer.Public[f].IsValid() {
			o.Local[f] = netip.Addr{}
		}
		if o.Local[f].IsValid() {
			o.Public[f] = cmp.Or(in.Self.Own.Overwrite[f], external[f], up.Public[f], o.Local[f])
		}
	}
	if o.Local == (inet.Pair{}) {
		return o, fmt.Errorf("%s has no address of the IP family that the nodes file gives this node", up.Link().Name)
	}

	if o.Accepts(WireGuard) {
		o.WireGuardKey = in.WireGuardKey
		o.WireGuardPorts = [2]int{cfg.WireGuard.Port, cfg.WireGuard.Port}
		if cfg.WireGuard.Mode == config.WireGuardSeparate {
			o.WireGuardPorts[inet.IPv6] = cfg.WireGuard.PortV6
		}
	}
	macs := derivedMACs(podCIDRs, o.Public)
	for _, f := range inet.Families {
		switch needed := macs[f] != (inet.MAC{}); {
		case needed && o.Accepts(VXLAN):
			o.VNI, o.VXLANPort, o.MACs[f] = cfg.VXLAN.VNI, cfg.VXLAN.Port, cmp.Or(in.MACs[f], macs[f])
		case !needed && (!o.Accepts(WireGuard) || cfg.WireGuard.Mode == config.WireGuardSeparate):
			o.Public[f] = netip.Addr{} // no pod traffic travels in this family
		}
	}
	return o, nil
}
