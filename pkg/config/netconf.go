package config

import (
	"fmt"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/inet"
)

// A backendKey is a key under Backend in net-conf.json.
type backendKey struct {
	name string
	// backends are those for which flannel reads the key.
	backends []Backend
	// option is the key that it sets; if empty, why says why there is none.
	option, why string
}

var (
	forVXLAN     = []Backend{BackendVXLAN, BackendAuto}
	forWireGuard = []Backend{BackendWireGuard}
)

// pskKey is no option: the versioned file lives in a ConfigMap, and flags
// show in the process list.
const pskKey = "PSK"

var backendKeys = []backendKey{
	{"VNI", forVXLAN, "vxlan.vni", ""},
	{"Port", forVXLAN, "vxlan.port", ""},
	{"GBP", forVXLAN, "vxlan.gbp", ""},
	{"DirectRouting", forVXLAN, "vxlan.directRouting", ""},
	{"Learning", forVXLAN, "", "every peer's MAC is known from its Node"},
	{"MacPrefix", forVXLAN, "", "it is for Windows"},
	{"Name", forVXLAN, "", "it is for Windows"},
	{"MTU", slices.Concat(forVXLAN, forWireGuard), "underlayMTU", ""},
	{"ListenPort", forWireGuard, "wireguard.port", ""},
	{"ListenPortV6", forWireGuard, "wireguard.portV6", ""},
	{"Mode", forWireGuard, "wireguard.mode", ""},
	{"PersistentKeepaliveInterval", forWireGuard, "wireguard.keepalive", ""},
	{pskKey, forWireGuard, "", ""},
}

// etcdKeys size the subnets that flannel hands out through etcd.
var etcdKeys = []string{"SubnetLen", "SubnetMin", "SubnetMax", "IPv6SubnetLen", "IPv6SubnetMin", "IPv6SubnetMax"}

var netConfKeys = slices.Concat([]string{"Network", "IPv6Network", "EnableIPv4", "EnableIPv6", "EnableNFTables", "Backend"}, etcdKeys)

func backendKeyNames() (names []string) {
	for _, k := range backendKeys {
		names = append(names, k.name)
	}
	return names
}

func findBackendKey(name string) (backendKey, error) {
	for _, k := range backendKeys {
		if strings.EqualFold(k.name, name) {
			return k, nil
		}
	}
	return backendKey{}, fmt.Errorf("unknown option %q; %s", document.Shorten(name), document.Suggest(name, backendKeyNames()))
}

func (l *loader) setBackendKey(k backendKey, from origin, text string) {
	switch {
	case l.failed["backend"]:
	case !slices.Contains(k.backends, l.Config.Backend):
		l.warnf("%s has no effect with the %s backend", from.name, l.Config.Backend)
	case k.why != "":
		l.warnf("%s has no effect: %s", from.name, k.why)
	case text == "", text == "0" && strings.Contains(k.name, "Port"): // flannel's way to ask for the default
	case k.name == pskKey:
		key, err := inet.CanonicalKey(text)
		if err != nil {
			l.failf(from, "%v", err)
		}
		l.Config.WireGuard.PSK, l.origins[pskKey] = key, from
	default:
		l.set(k.option, from, text)
	}
}

// readNetConf applies flannel's file. Unlike ours, it may hold unknown keys:
// flannel lets them pass, so they only draw a warning.
func (l *loader) readNetConf(name string, text []byte) {
	r := &document.Reader{Name: name, FoldCase: true}
	defer func() { l.fileFailed(r.Err()) }()
	root, ok := r.Parse(text, 0)
	if !ok {
		return
	}
	top := l.netConfFields(root, netConfKeys, func(key string, v document.Value) {
		if key == "apiVersion" {
			v.Failf("this looks like the versioned file; pass it with --config")
		}
	})
	if r.Err() != nil {
		return
	}

	for _, f := range []struct {
		network, enable, option, family string
		on                              bool
	}{
		{"Network", "EnableIPv4", "families.ipv4", "IPv4", true},
		{"IPv6Network", "EnableIPv6", "families.ipv6", "IPv6", false},
	} {
		on := netConfBool(top, f.enable, f.on)
		l.set(f.option, origin{name + ": " + f.enable, rankFile}, fmt.Sprint(on))
		v, given := top[f.network]
		if !given {
			continue
		}
		switch cidr, _ := v.Text(); {
		case cidr == "" || cidr == "0.0.0.0/0" || cidr == "::/0": // k3s's way to say unused
		case strings.Contains(cidr, ":") != (f.family == "IPv6"):
			v.Failf("%q is not an %s range", document.Shorten(cidr), f.family)
		case !on:
			l.warnf("%s has no effect, since %s is not true", v.Place(), f.enable)
		default:
			l.set("clusterCIDRs", origin{v.Place(), rankFile}, cidr)
		}
	}
	if netConfBool(top, "EnableNFTables", false) {
		l.set("firewall.mode", origin{top["EnableNFTables"].Place(), rankFile}, string(FirewallNFTables))
	}
	for _, key := range etcdKeys {
		if v, ok := top[key]; ok {
			l.warnf("%s has no effect: a node's range comes from its Node, or from --pod-cidr", v.Place())
		}
	}

	if v, ok := top["Backend"]; ok {
		l.readBackend(v)
	} else {
		l.noBackend = &origin{name, rankFile}
	}
}

// checkNetworks refuses, as flannel does, a net-conf.json that enables two
// families and gives a range for one.
func (l *loader) checkNetworks() {
	c := &l.Config
	if l.versioned() || len(c.ClusterCIDRs) == 0 || l.failed["clusterCIDRs"] || l.failed[wholeFile] {
		return
	}
	has := families(c.ClusterCIDRs)
	if from := l.origins["families.ipv4"]; from.rank == rankFile && c.Families.IPv4 && !has.IPv4 {
		l.failf(from, "is true unless set to false, and then needs Network")
	}
	if from := l.origins["families.ipv6"]; from.rank == rankFile && c.Families.IPv6 && !has.IPv6 {
		l.failf(from, "is true, and so needs IPv6Network")
	}
}

func (l *loader) readBackend(section document.Value) {
	fields := l.netConfFields(section, append(backendKeyNames(), "Type"), func(string, document.Value) {})
	kind, ok := fields["Type"]
	if !ok {
		if section.IsMap() {
			section.Failf(`"Type" is missing; add "Type": "vxlan"`)
		}
		return
	}
	if name, ok := kind.Text(); ok {
		l.set("backend", origin{kind.Place(), rankFile}, name)
	}
	for _, k := range backendKeys {
		if v, ok := fields[k.name]; ok {
			if text, ok := v.Text(); ok {
				l.setBackendKey(k, origin{v.Place(), rankFile}, text)
			}
		}
	}
}

// netConfFields returns the keys that have a value, and warns of unknown ones.
func (l *loader) netConfFields(section document.Value, valid []string, unknown func(string, document.Value)) map[string]document.Value {
	fields := map[string]document.Value{}
	section.Fields(valid, func(key string, v document.Value) {
		if !v.IsNull() {
			fields[key] = v
		}
	}, func(key string, v document.Value) {
		l.warnf("%s: unknown key %q has no effect; %s", strings.TrimSuffix(v.Place(), ": "), document.Shorten(key), document.Suggest(key, valid))
		unknown(key, v)
	})
	return fields
}

func netConfBool(fields map[string]document.Value, key string, otherwise bool) bool {
	v, ok := fields[key]
	if !ok {
		return otherwise
	}
	text, ok := v.Text()
	on, err := parseBool(text)
	if err != nil {
		if ok {
			v.Failf("%v", err)
		}
		return otherwise
	}
	return on
}
