package routing

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/sysctl"
	"k3snet.io/k3snet/internal/inet"
)

// Forwarding turns it on for the pods' families, and reports whether it had to.
func (r *Router) Forwarding(p *plan.Plan) (changed bool, err error) {
	var errs []error
	ensure := func(name string) error {
		did, err := sysctl.Ensure(name, "1")
		changed = changed || did
		return err
	}
	if p.Range(inet.IPv4).IsValid() {
		errs = append(errs, ensure("ipv4/ip_forward"))
		// IPv4 goes by the setting of the link that a packet arrives on.
		names := []string{r.cfg.Bridge, p.Uplink.Link().Name}
		for _, dev := range r.devices {
			names = append(names, dev.Name)
		}
		for _, name := range names {
			if err := ensure("ipv4/conf/" + name + "/forwarding"); !errors.Is(err, fs.ErrNotExist) {
				errs = append(errs, err)
			}
		}
	}
	if p.Range(inet.IPv6).IsValid() {
		const name = "ipv6/conf/all/forwarding"
		switch now, err := sysctl.Get(name); {
		case err != nil:
			errs = append(errs, fmt.Errorf("this node has IPv6 pods, but its kernel has IPv6 turned off: %w", err))
		case now != "1":
			if err = r.keepAdvertisements(); err == nil {
				err = ensure(name)
			}
			errs = append(errs, err)
		}
		errs = append(errs, r.followUplink(p.Uplink.Link().Name))
	}
	return changed, errors.Join(errs...)
}

// followUplink gives an uplink that was made again, and so is back at the
// kernel's default, the accept_ra that it had.
func (r *Router) followUplink(name string) (err error) {
	setting := "ipv6/conf/" + name + "/accept_ra"
	switch now, _ := sysctl.Get(setting); {
	case now == "2":
		r.advertised = name
	case now == "1" && r.advertised == name:
		_, err = sysctl.Ensure(setting, "2")
	}
	return err
}

// keepAdvertisements must run before IPv6 forwarding is turned on, which at
// once removes the routes that routers advertised, unless accept_ra is 2.
func (r *Router) keepAdvertisements() error {
	names, err := sysctl.List("ipv6/conf")
	if err != nil {
		return err
	}
	for _, name := range names {
		if name == "all" || name == "default" || name == "lo" || name == r.cfg.Bridge || strings.HasPrefix(name, "veth") {
			continue
		}
		setting := "ipv6/conf/" + name + "/accept_ra"
		if now, _ := sysctl.Get(setting); now == "1" {
			if _, err := sysctl.Ensure(setting, "2"); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
