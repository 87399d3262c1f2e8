package main

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/textfile"
)

const maxResolvConf = 64 << 10

var (
	// referenceKeys are all that the reference bridge plugin or kubenet has, and k3snet's own entry lacks.
	referenceKeys = []string{
		"isGateway", "isDefaultGateway", "forceAddress", "promiscMode", "ipMasq", "ipMasqBackend", "addIf",
		"vlan", "vlanTrunk", "preserveDefaultVlan", "macspoofchk", "enabledad", "disableContainerInterface", "portIsolation",
	}
	// standInKeys are the settings of an entry that was written for that plugin.
	standInKeys = []string{
		"bridge", "mtu", "hairpinMode", "isGateway", "isDefaultGateway", "forceAddress", "promiscMode", "ipMasq", "ipMasqBackend",
		"ipam", "dns", "firewall", "hostPortAddresses", "hostPortLoopback", "bigTCP",
	}
	// idleKeys do nothing there either: the interface's name comes from the runtime, and the other needs a VLAN.
	idleKeys      = []string{"addIf", "preserveDefaultVlan"}
	hostLocalKeys = []string{"type", "subnet", "rangeStart", "rangeEnd", "gateway", "ranges", "routes", "dataDir", "resolvConf"}
)

// isStandIn reports whether an entry was written for the reference plugin. It goes
// by what k3snet's own entry cannot have, so that none of those changes its meaning.
func isStandIn(conf object) bool {
	return !conf.has("podCIDRs") && slices.ContainsFunc(conf, func(m member) bool {
		switch {
		case m.isAny("ipam"):
			return !isEmptyObject(m.value)
		case m.isAny("hairpinMode"):
			return new(flag).UnmarshalJSON(m.value) == nil
		}
		return m.isAny(referenceKeys...)
	})
}

// refuseUnsupported lets a key pass whose value asks for nothing, since tools write out all that they know.
func refuseUnsupported(o object, where string, settings, ignored []string) error {
	for _, m := range o {
		if !m.isAny(settings...) && !m.isAny(ignored...) && !m.hasDomain() && !isZero(m.value) {
			return failf(types.ErrUnsupportedField, "%sunsupported key %.40q with value %.80s: the keys are %s",
				where, m.key, m.value, strings.Join(settings, ", "))
		}
	}
	return nil
}

func isZero(value json.RawMessage) bool {
	compact := strings.Join(strings.Fields(scalar(value)), "")
	return slices.Contains([]string{"", "0", "false", "[]", "{}"}, compact)
}

// hostRange is a range as host-local spells it.
type hostRange struct {
	Subnet                        prefix
	RangeStart, RangeEnd, Gateway address
}

type rangeSet []hostRange

func pools(sets []rangeSet) [][]pods.Range {
	var out [][]pods.Range
	for _, set := range sets {
		var pool []pods.Range
		for _, r := range set {
			pool = append(pool, pods.Range{
				Subnet: netip.Prefix(r.Subnet), Gateway: netip.Addr(r.Gateway), First: netip.Addr(r.RangeStart), Last: netip.Addr(r.RangeEnd),
			})
		}
		out = append(out, pool)
	}
	return out
}

// parseStandIn reads the reference plugin's keys, as many as it can.
func (c *call) parseStandIn(cfg *config, ipRanges []rangeSet) error {
	var (
		hairpin bool
		backend text
		errs    []error
	)
	for _, setting := range []struct {
		key  string
		into *bool
	}{
		{"hairpinMode", &hairpin}, {"promiscMode", &cfg.PromiscMode}, {"isGateway", &cfg.IsGateway},
		{"isDefaultGateway", &cfg.IsDefaultGateway}, {"forceAddress", &cfg.ForceAddress}, {"ipMasq", &cfg.IPMasq},
	} {
		errs = append(errs, c.conf.get(setting.key, (*flag)(setting.into)))
	}
	errs = append(errs, c.conf.get("ipMasqBackend", &backend), c.parseIPAM(cfg, ipRanges))
	cfg.IPMasqBackend, cfg.HairpinMode = strings.ToLower(string(backend)), "none"
	if hairpin {
		cfg.HairpinMode = "hairpin-veth"
	}
	switch err := cmp.Or(errs...); {
	case err != nil:
		return err
	case hairpin && cfg.PromiscMode:
		return failf(types.ErrInvalidNetworkConfig, "hairpinMode and promiscMode exclude each other")
	case !slices.Contains([]string{"", "nftables", "iptables"}, cfg.IPMasqBackend):
		return failf(types.ErrInvalidNetworkConfig, "ipMasqBackend %.40q is not nftables or iptables", backend)
	}
	return nil
}

func (c *call) parseIPAM(cfg *config, ipRanges []rangeSet) error {
	var section object
	var kind, ownKind text
	if err := cmp.Or(c.conf.get("ipam", &section), section.get("type", &kind), c.conf.get("type", &ownKind)); err != nil {
		return err
	}
	switch {
	case kind == "host-local":
		return c.parseHostLocal(cfg, section, ipRanges)
	case kind == "" && slices.ContainsFunc(section, func(m member) bool { return !isZero(m.value) }):
		return failf(types.ErrInvalidNetworkConfig, `ipam has settings but no type: add one, such as "type": "host-local"`)
	case kind == "":
		return nil
	case !isIdentifier(string(kind)):
		return failf(types.ErrInvalidNetworkConfig, "ipam's type %.80q %s", kind, identifierRule)
	case kind == ownKind, kind == "k3snet":
		return failf(types.ErrInvalidNetworkConfig, "ipam's type %s is this plugin, which would run itself: use host-local", kind)
	}
	cfg.Delegate = &ipam.Delegate{Type: string(kind), Conf: c.conf.encode(), Path: c.getenv("CNI_PATH"), Args: c.getenv("CNI_ARGS")}
	return nil
}

func (c *call) parseHostLocal(cfg *config, section object, ipRanges []rangeSet) error {
	var (
		single              hostRange
		sets                []rangeSet
		dataDir, resolvConf text
	)
	err := cmp.Or(
		refuseUnsupported(section, "ipam: ", hostLocalKeys, []string{"name"}),
		section.get("subnet", &single.Subnet), section.get("gateway", &single.Gateway),
		section.get("rangeStart", &single.RangeStart), section.get("rangeEnd", &single.RangeEnd), section.get("ranges", &sets),
		section.get("routes", &cfg.Routes), section.get("dataDir", &dataDir), section.get("resolvConf", &resolvConf))
	// In host-local's order, which numbers its cursors.
	if netip.Prefix(single.Subnet).IsValid() {
		ipRanges = append(ipRanges, rangeSet{single})
	}
	cfg.hostLocal, cfg.resolvConf, cfg.Pools = true, string(resolvConf), pools(append(ipRanges, sets...))
	if dataDir != "" && !filepath.IsAbs(string(dataDir)) {
		return failf(types.ErrInvalidNetworkConfig, "ipam: dataDir %.80q is not an absolute path", dataDir)
	}
	cfg.DataDir = string(dataDir)
	switch {
	case err != nil:
		return err
	case slices.Contains(cfg.Routes, nil):
		return failf(types.ErrInvalidNetworkConfig, "ipam: null does not belong in routes")
	case !c.atLeast("0.3.0") && repeatsFamily(cfg.Pools):
		return failf(types.ErrInvalidNetworkConfig, "ipam: two addresses of one family need cniVersion 0.3.0 or later")
	}
	return nil
}

func repeatsFamily(pools [][]pods.Range) bool {
	isIPv4 := func(pool []pods.Range) bool { return len(pool) > 0 && pool[0].Subnet.Addr().Is4() }
	return len(pools) > 2 || len(pools) == 2 && isIPv4(pools[0]) == isIPv4(pools[1])
}

// readResolvConf returns nothing for no path.
func readResolvConf(path string) (dns types.DNS, _ error) {
	if path == "" {
		return dns, nil
	}
	data, err := textfile.ReadRegular(path, maxResolvConf)
	if err != nil {
		return dns, failf(types.ErrIOFailure, "ipam: resolvConf: %v", err)
	}
	for line := range strings.Lines(string(data)) {
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch values := words[1:]; words[0] {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, values[0])
		case "domain":
			dns.Domain = values[0]
		case "search":
			dns.Search = append(dns.Search, values...)
		case "options":
			dns.Options = append(dns.Options, values...)
		}
	}
	return dns, nil
}
