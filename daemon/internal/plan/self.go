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

// viewpoint is all about this node that a peer's plan depends on.
type viewpoint struct {
	cfg       *config.Config
	name      string
	apiServer netip.Addr
	podCIDRs  []netip.Prefix
	addresses []netip.Addr
	// uplink and offer are empty while the host allows no network.
	uplink *Uplink
	offer  Offer
	// vxlanNames are by underlay family.
	vxlanNames [2]string
	// shaken is Facts.Shaken.
	shaken map[string]bool
}

func (v *viewpoint) has(f inet.Family) bool { return inet.First(v.podCIDRs, f).IsValid() }

// viewpoint returns one that serves to judge claims even beside an error.
func (pl *Planner) viewpoint(f Facts, self *Node, podCIDRs []netip.Prefix) (viewpoint, error) {
	v := viewpoint{cfg: f.Config, name: self.Name, apiServer: f.APIServer, podCIDRs: podCIDRs, uplink: &Uplink{}, shaken: f.Shaken}
	for _, family := range inet.Families {
		v.vxlanNames[family] = VXLANName(family, f.Config.VXLAN.VNI)
	}
	previous := ""
	if last := f.Last.Network; last != nil {
		previous = last.Uplink.Link().Name
	}
	candidates, err := pl.uplinks.find(f.Host, f.Config.Node, self, previous)
	if err != nil {
		return v, err
	}
	pl.census.update(self.Name, f.Nodes)
	v.uplink = pl.census.choose(candidates, self, podCIDRs)
	if err := v.checkOwnRanges(); err != nil {
		return v, err
	}
	offer, err := v.ownOffer(self, f.WireGuardKey.Public, keptMACs(f.Last.Network, self, podCIDRs), pl.census.borrowing)
	if err != nil {
		return v, OfferError{err}
	}
	offered := *self
	offered.Offer = &offer
	v.offer, v.addresses = offer, outside(podCIDRs, offered.Addresses())
	return v, nil
}

// OfferError means that the uplink is known, but what to publish is not.
type OfferError struct{ error }

// keptMACs returns the tunnel MACs that peers know, unless they were derived
// from a podCIDR that may now go to another node.
func keptMACs(last *Network, self *Node, podCIDRs []netip.Prefix) (macs [2]inet.MAC) {
	switch published := self.Offer; {
	case self.Listed:
	case last != nil && last.Self.UID == self.UID && slices.Equal(last.PodCIDRs, podCIDRs):
		macs = last.Offer.MACs
	case published != nil && (published.Flannel || slices.Equal(published.PodCIDRs, podCIDRs)):
		macs = published.MACs
	}
	return macs
}

// ownRanges returns the node's podCIDRs in the families in use, IPv4 first.
func ownRanges(f Facts, self *Node) ([]netip.Prefix, error) {
	cfg := f.Config
	if self == nil {
		return nil, fmt.Errorf("waiting for a node named %q to appear in %s", f.Name, cmp.Or(cfg.Node.NodesFile, "the cluster"))
	}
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

// holdsHosts reports whether a range holds the API server, or an address or gateway of the uplink.
func (v *viewpoint) holdsHosts(r netip.Prefix) bool {
	return r.Contains(v.apiServer) || v.uplink.harm(r) != ""
}

func (v *viewpoint) checkOwnRanges() error {
	ranges := v.podCIDRs
	if v.cfg.Backend == config.BackendWireGuard {
		// It lets nothing for a cluster CIDR leave in clear.
		ranges = slices.Concat(ranges, v.cfg.ClusterCIDRs)
	}
	for _, r := range ranges {
		if r.Contains(v.apiServer) {
			return fmt.Errorf("%w: the pod range %s covers the API server's address %s; narrow it to what pods use", ErrMisconfigured, r, v.apiServer)
		}
		if harm := v.uplink.harm(r); harm != "" {
			return fmt.Errorf("%w: the pod range %s overlaps the node's own network%s; give the pods another range",
				ErrMisconfigured, r, harm)
		}
	}
	if err := v.checkRanges(v.podCIDRs); err != nil {
		return fmt.Errorf("%w: this node's %w", ErrMisconfigured, err)
	}
	return nil
}

// overlap names a pod range that hides a part of the uplink's network, where
// nothing is known to be. The longer prefix wins.
func (v *viewpoint) overlap(podsOnly []netip.Prefix) error {
	for _, r := range slices.Concat(podsOnly, v.podCIDRs) {
		if i := slices.IndexFunc(v.uplink.Networks, r.Overlaps); i >= 0 {
			return fmt.Errorf("the pod range %s overlaps the node's own network %s, so hosts in both cannot be reached",
				r, v.uplink.Networks[i])
		}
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
			return []Path{WireGuard, VXLAN, Direct, External, Proving}, "wireguard"
		}
		return []Path{WireGuard}, "wireguard"
	}
	if cfg.VXLAN.DirectRouting {
		return []Path{Direct, VXLAN, External}, "vxlan"
	}
	return []Path{VXLAN, Direct, External}, "vxlan"
}

func (v *viewpoint) ownOffer(self *Node, wireGuardKey string, kept [2]inet.MAC, borrowing [2]int) (Offer, error) {
	cfg, up, podCIDRs := v.cfg, v.uplink, v.podCIDRs
	if self.Own.Problem != "" {
		return Offer{}, errors.New(self.Own.Problem)
	}
	o := Offer{Local: up.Local, Inherited: up.inherited, MTU: cmp.Or(cfg.UnderlayMTU, up.MTU), PodCIDRs: podCIDRs}
	o.Paths, o.BackendType = paths(cfg)
	if len(up.OnLink) <= MaxOnLink {
		o.OnLink = up.OnLink
	}
	if up.Links[inet.IPv4].StrictRP && v.has(inet.IPv4) {
		o.Paths = slices.DeleteFunc(o.Paths, func(p Path) bool { return p == Probed })
	}

	var external inet.Pair
	if cfg.ExternalIP {
		external = inet.PairOf(self.External...)
	}
	for _, f := range inet.Families {
		// Peers that read a nodes file know only the addresses in it.
		if self.Listed && !self.Offer.Public[f].IsValid() {
			o.Local[f] = netip.Addr{}
		}
		if o.Local[f].IsValid() {
			o.Public[f] = cmp.Or(self.Own.Overwrite[f], external[f], up.Public[f], o.Local[f])
		}
	}
	if o.Local == (inet.Pair{}) {
		return o, fmt.Errorf("%s has no address of the IP family that the nodes file gives this node", up.Link().Name)
	}

	if o.Accepts(WireGuard) {
		o.WireGuardKey = wireGuardKey
		o.WireGuardPorts = [2]int{cfg.WireGuard.Port, cfg.WireGuard.Port}
		if cfg.WireGuard.Mode == config.WireGuardSeparate {
			o.WireGuardPorts[inet.IPv6] = cfg.WireGuard.PortV6
		}
	}
	native := underlays(podCIDRs, o.Public)
	for _, f := range inet.Families {
		// A peer may have no other family, and IPv6 may have no room for IPv6 pods.
		lent := borrowing[f] > 0 && v.has(f.Other()) || f == inet.IPv4 && v.has(inet.IPv6) && o.Accepts(VXLAN) && tooNarrow(o.MTU)
		switch needed := native[f] || lent && o.Public[f].IsValid(); {
		case needed && o.Accepts(VXLAN):
			o.VNI, o.VXLANPort, o.MACs[f] = cfg.VXLAN.VNI, cfg.VXLAN.Port, cmp.Or(kept[f], derivedMAC(podCIDRs, f))
		case !needed && (!o.Accepts(WireGuard) || cfg.WireGuard.Mode == config.WireGuardSeparate):
			o.Public[f] = netip.Addr{} // no pod traffic travels in this family
		}
	}
	return o, nil
}
