package bridge

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

// sharedAlias marks a shared bridge that k3snet made. It is not IsOurs: nothing repairs or retires it.
const sharedAlias = "k3snet bridge"

// ErrOtherAddress means that a shared bridge has an address in a gateway's way.
var ErrOtherAddress = errors.New(`set "forceAddress" to replace it, or choose another bridge name`)

// WasMadeShared reports whether EnsureShared made l.
func WasMadeShared(l rtnl.Link) bool { return l.Kind == "bridge" && l.Alias == sharedAlias }

// EnsureShared is Ensure for a bridge that may be the host's or another network's. It makes
// one that is missing, raises it, and takes nothing away. Its gateways are left to AddGateways.
func EnsureShared(c *rtnl.Conn, cfg Config) (rtnl.Link, error) {
	br, err := c.LinkByName(cfg.Name)
	var settings []rtnl.Setting
	if rtnl.IsGone(err) {
		// Given at creation, the MTU goes on following the ports.
		switch err := c.CreateLink(cfg.Name, "bridge", rtnl.MTU(cfg.MTU)); {
		case err == nil:
			settings = append(settings, rtnl.Alias(sharedAlias))
		case !errors.Is(err, unix.EEXIST):
			return br, fmt.Errorf("create bridge %s: %w", cfg.Name, err)
		}
		br, err = c.LinkByName(cfg.Name)
	}
	if err != nil {
		return br, err
	}
	if err := CheckKind(br); err != nil {
		return br, err
	}
	// A pod must not be able to advertise itself as the node's router. The host's own bridge may depend on advertisements.
	if made := settings != nil || WasMadeShared(br); made && br.Sysctls.AcceptsRA {
		if err := sysctl.SetIfPresent(sysctl.IPv6(br.Name, "accept_ra"), "0"); err != nil {
			return br, err
		}
	}
	if cfg.Promiscuous && !br.Promiscuous {
		settings = append(settings, rtnl.Promiscuous(true))
	}
	if settings == nil && br.Up {
		return br, nil
	}
	return br, c.SetLink(br, append(settings, rtnl.Up(true))...)
}

// AddGateways gives a shared bridge cfg's gateways. Any other IPv4 address, or IPv6 address of the
// same subnet, is in their way unless it is among others: with force it is removed, and otherwise refused.
func AddGateways(c *rtnl.Conn, br *rtnl.Link, cfg Config, others []netip.Prefix, force bool) error {
	have, err := c.Addresses(br.Index)
	if err != nil || hasGateways(have, cfg) {
		return err
	}
	var stale []rtnl.Address
	for _, a := range have {
		blocked := slices.IndexFunc(cfg.Gateways, func(gateway netip.Prefix) bool {
			bothIPv4 := gateway.Addr().Is4() && a.Prefix.Addr().Is4()
			return !HasAddress(have, gateway) && (bothIPv4 || gateway.Overlaps(a.Prefix))
		})
		if blocked < 0 || slices.Contains(cfg.Gateways, a.Prefix) || slices.Contains(others, a.Prefix) {
			continue
		}
		if !force {
			return fmt.Errorf("bridge %s has the address %s, so it cannot become the gateway %s: %w",
				br.Name, a.Prefix, cfg.Gateways[blocked], ErrOtherAddress)
		}
		stale = append(stale, a)
	}
	now, err := c.LinkByName(br.Name)
	if err != nil {
		return err
	}
	// Once set, even to what it was, the MAC no longer follows the ports.
	br.MAC = cmp.Or(now.MAC, RandomMAC())
	if err := c.SetLink(*br, rtnl.MAC(br.MAC)); err != nil {
		return err
	}
	_, err = readdress(c, *br, cfg, have, stale)
	return err
}
