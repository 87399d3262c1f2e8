// Package bridge manages the pods' bridge and their veth pairs.
package bridge

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

// aliasStart starts the bridge's alias, which goes on with its MAC. Running pods
// have that MAC cached, so a change to it is undone.
const aliasStart = "k3snet gateway "

// MinMTU6 is the MTU below which a link loses IPv6.
const MinMTU6 = 1280

// Config is what the bridge and its ports should be.
type Config struct {
	Name string
	MTU  int
	// Gateways are the bridge's addresses, with their subnets' lengths.
	Gateways                     []netip.Prefix
	Hairpin, Promiscuous, BigTCP bool
	// Shared says that the bridge may be the host's or another network's, with routers on it.
	Shared bool
	// OtherNetwork, if set, picks the veths of ours that forbid renumbering.
	OtherNetwork func(veth string) bool
}

// IsOurs reports whether Ensure made or adopted l.
func IsOurs(l rtnl.Link) bool { return l.Kind == "bridge" && strings.HasPrefix(l.Alias, aliasStart) }

// CheckKind refuses a link that has taken the bridge's name.
func CheckKind(l rtnl.Link) error {
	if l.Kind != "bridge" {
		return fmt.Errorf("%s exists and is not a bridge: delete it, or choose another bridge name", l.Name)
	}
	return nil
}

// Ensure makes the bridge what cfg says, and writes nothing if it is. The MTU of a
// working bridge is left to Fit. Several processes may call it at once.
//
// It returns the bridge if pods may be put on it, also beside an error.
func Ensure(c *rtnl.Conn, cfg Config) (br rtnl.Link, changed bool, err error) {
	br, err = c.LinkByName(cfg.Name)
	created := rtnl.IsGone(err)
	if created {
		// The MTU follows separately: only then does the kernel keep it.
		err = c.CreateLink(cfg.Name, "bridge", rtnl.MAC(DeriveMAC(cfg.Gateways[0].Addr())))
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return br, false, fmt.Errorf("create bridge %s: %w", cfg.Name, err)
		}
		br, err = c.LinkByName(cfg.Name)
	}
	if err != nil {
		return br, created, err
	}
	if err := CheckKind(br); err != nil {
		return rtnl.Link{}, false, err
	}
	have, err := c.Addresses(br.Index)
	if err != nil {
		return br, created, err
	}
	stale := slices.DeleteFunc(slices.Clone(have), func(a rtnl.Address) bool {
		return a.Prefix.Addr().IsLinkLocalUnicast() || slices.Contains(cfg.Gateways, a.Prefix)
	})
	if len(stale) > 0 {
		if err := refuseShared(c, br, cfg, stale[0].Prefix); err != nil {
			if !hasGateways(have, cfg) {
				return rtnl.Link{}, false, err
			}
			stale = nil // it serves us as it is, and others too
		}
	}
	configured, configureErr := configure(c, &br, cfg)
	addressed, addressErr := readdress(c, br, cfg, have, stale)
	return br, created || configured || addressed, errors.Join(configureErr, addressErr)
}

// Serves reports whether the bridge is up, with its gateways.
func Serves(c *rtnl.Conn, cfg Config) bool {
	br, err := c.LinkByName(cfg.Name)
	if err != nil || br.Kind != "bridge" || !br.Up {
		return false
	}
	have, _ := c.Addresses(br.Index)
	return hasGateways(have, cfg)
}

func hasGateways(have []rtnl.Address, cfg Config) bool {
	return !slices.ContainsFunc(cfg.Gateways, func(gateway netip.Prefix) bool { return !HasAddress(have, gateway) })
}

// HasAddress reports whether p is among the addresses.
func HasAddress(addresses []rtnl.Address, p netip.Prefix) bool {
	return slices.ContainsFunc(addresses, func(a rtnl.Address) bool { return a.Prefix == p })
}

// refuseShared keeps renumbering from cutting off the host or another network.
func refuseShared(c *rtnl.Conn, br rtnl.Link, cfg Config, other netip.Prefix) error {
	links, err := c.AllLinks()
	var foreign []string
	for _, l := range links {
		if l.Master != br.Index {
			continue
		}
		// On a bridge that we have adopted, another plugin's pods are ours too.
		ours := l.Kind == "veth" && (IsPodName(l.Name) || IsOurs(br) && HasVethPrefix(l.Name))
		otherNetwork := cfg.OtherNetwork != nil && cfg.OtherNetwork(l.Name)
		if !ours || otherNetwork {
			foreign = append(foreign, l.Name)
		}
	}
	if len(foreign) == 0 {
		return err
	}
	return fmt.Errorf("bridge %s has the address %s and %d ports of another network (%s), so it cannot become the gateway %v: "+
		"delete those pods, or choose another bridge name",
		br.Name, other, len(foreign), strings.Join(foreign[:min(len(foreign), 5)], ", "), cfg.Gateways)
}

// wantedMAC returns the MAC in the bridge's alias. Without one the bridge is not
// adopted yet, and keeps the MAC that it has.
func wantedMAC(br rtnl.Link, cfg Config) (mac inet.MAC, adopted bool) {
	if remembered, err := net.ParseMAC(strings.TrimPrefix(br.Alias, aliasStart)); IsOurs(br) && err == nil && len(remembered) == len(mac) {
		return inet.MAC(remembered), true
	}
	return cmp.Or(br.MAC, DeriveMAC(cfg.Gateways[0].Addr())), false
}

// configure corrects the bridge's settings, and updates br's MAC and MTU.
func configure(c *rtnl.Conn, br *rtnl.Link, cfg Config) (changed bool, err error) {
	mac, adopted := wantedMAC(*br, cfg)
	// The MTU goes first and alone, since the IPv6 settings come and go with it.
	unused := !adopted && !br.Up
	resized := br.MTU < cfg.leastMTU() || unused && br.MTU != cfg.MTU
	if resized {
		br.MTU = cfg.MTU
		if err := c.SetLink(*br, rtnl.MTU(cfg.MTU)); err != nil {
			return false, err
		}
	}
	var sysctlErr error
	if br.Sysctls.AcceptsRA || resized {
		// A pod must not be able to advertise itself as the node's router.
		changed, sysctlErr = sysctl.EnsureIfPresent(sysctl.IPv6(br.Name, "accept_ra"), "0")
	}

	settings := bigTCP(*br, cfg.BigTCP)
	if !adopted {
		settings = append(settings, rtnl.Alias(aliasStart+mac.String()))
	}
	if !adopted || mac != br.MAC {
		// Once set, even to what it was, the MAC no longer follows the ports.
		settings = append(settings, rtnl.MAC(mac))
	}
	if br.Bridge != (rtnl.Bridge{}) {
		settings = append(settings, rtnl.FilteredBridge())
	}
	if len(settings) == 0 && br.Up && br.Promiscuous == cfg.Promiscuous {
		return changed || resized, sysctlErr
	}
	if !br.Up {
		_ = c.SetLink(*br, rtnl.NoLinkLocal()) // fails where there is no IPv6
	}
	br.MAC = mac
	return true, errors.Join(sysctlErr, c.SetLink(*br, append(settings, rtnl.Up(true), rtnl.Promiscuous(cfg.Promiscuous))...))
}

// readdress gives the bridge its gateways and their routes, in place of the stale addresses.
func readdress(c *rtnl.Conn, br rtnl.Link, cfg Config, have, stale []rtnl.Address) (changed bool, err error) {
	var errs []error
	if len(stale) > 0 {
		// The old go first: a new IPv4 address in the same subnet would go with them.
		for _, a := range stale {
			errs = append(errs, c.DeleteAddress(a))
		}
		changed = true
		have, err = c.Addresses(br.Index)
		if err != nil {
			return true, err
		}
	}
	hasLinkLocal := slices.ContainsFunc(have, func(a rtnl.Address) bool { return inet.IsLinkLocal6(a.Prefix.Addr()) })
	for _, gateway := range cfg.Gateways {
		want := []netip.Prefix{gateway}
		if gateway.Addr().Is6() && !hasLinkLocal {
			_, err := sysctl.EnsureIfPresent(sysctl.IPv6(br.Name, "disable_ipv6"), "0")
			errs = append(errs, err)
			want = append(want, linkLocal(br.MAC))
		}
		for _, p := range want {
			if !HasAddress(have, p) {
				changed = true
				errs = append(errs, addAddress(c, br, p))
			}
		}
		routed, err := ensureSubnetRoute(c, br, gateway)
		changed = changed || routed
		errs = append(errs, err)
	}
	return changed, errors.Join(errs...)
}

func addAddress(c *rtnl.Conn, l rtnl.Link, p netip.Prefix) error {
	if err := c.AddAddress(rtnl.Address{Prefix: p, Link: l.Index}); err != nil {
		return fmt.Errorf("%s: %w", l.Name, err)
	}
	return nil
}

// ensureSubnetRoute puts back the route that the kernel made for a gateway.
func ensureSubnetRoute(c *rtnl.Conn, br rtnl.Link, gateway netip.Prefix) (changed bool, err error) {
	pod := gateway.Masked().Addr().Next()
	if pod == gateway.Addr() {
		pod = pod.Next()
	}
	if now, _ := c.RouteTo(pod); now.Link == br.Index {
		return false, nil
	}
	route := rtnl.Route{Dst: gateway.Masked(), Link: br.Index, Type: unix.RTN_UNICAST, Protocol: unix.RTPROT_KERNEL}
	if pod.Is4() {
		route.Source = gateway.Addr()
	} else {
		route.Metric = 256
	}
	return c.AddRoute(route)
}

// Fit gives the bridge the least MTU of its ports among links, or cfg's if it has
// none. It must not go below its pods' MTU even when cfg's does: bridge netfilter
// drops the fragments that are larger than the bridge's.
func Fit(c *rtnl.Conn, cfg Config, links []rtnl.Link) (changed bool, err error) {
	br, err := c.LinkByName(cfg.Name)
	if err != nil {
		return false, err
	}
	least := 0
	for _, l := range links {
		if l.Master == br.Index && (least == 0 || l.MTU < least) {
			least = l.MTU
		}
	}
	mtu := max(cmp.Or(least, cfg.MTU), cfg.leastMTU())
	if mtu == br.MTU {
		return false, nil
	}
	return true, c.SetLink(br, rtnl.MTU(mtu))
}

// leastMTU keeps one small port from costing every pod its IPv6 gateway.
func (cfg Config) leastMTU() int {
	if inet.First(cfg.Gateways, inet.IPv6).IsValid() {
		return MinMTU6
	}
	return 0
}

// EnableForwarding turns on forwarding for the gateways' families, unless the bridge has it.
func EnableForwarding(br rtnl.Link, cfg Config) (err error) {
	for _, gateway := range cfg.Gateways {
		switch family := inet.FamilyOf(gateway.Addr()); {
		case br.Sysctls.Forwards[family]:
		case family == inet.IPv4:
			_, err = sysctl.Ensure("ipv4/ip_forward", "1")
		default:
			_, err = sysctl.ForwardIPv6(br.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// HasNetfilter reports whether the br_netfilter module is loaded.
func HasNetfilter() bool {
	_, err := sysctl.Get("bridge/bridge-nf-call-iptables")
	return !errors.Is(err, unix.ENOENT)
}
