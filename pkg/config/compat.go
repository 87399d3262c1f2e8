package config

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/flannel"
)

// A flagDef is a flag: an option's own, or one that is translated to options.
type flagDef struct {
	name string
	// arg is empty for a switch.
	arg   string
	help  string
	apply func(l *loader, from origin, text string)
}

// alias is another name for an option's flag.
func alias(name, arg, key string) flagDef {
	return flagDef{name, arg, "sets `" + key + "`", func(l *loader, from origin, text string) { l.set(key, from, text) }}
}

func deprecated(name, key, instead string) flagDef {
	return flagDef{name, "", "sets `" + key + "`; k3snet prefers its own `" + instead + "`", func(l *loader, from origin, text string) {
		form := instead
		if on, err := parseBool(text); err == nil && !on {
			form += "=false"
		}
		l.warnf("in k3snet, though not in k3s, %s is deprecated; use %s", from.name, form)
		l.set(key, from, text)
	}}
}

func noEffect(name, arg, why string) flagDef {
	return flagDef{name, arg, "warns that it has no effect: " + why, func(l *loader, from origin, _ string) {
		l.warnf("%s has no effect: %s", from.name, why)
	}}
}

func refused(name, why string) flagDef {
	return flagDef{name, "TEXT", "refused: " + why, func(l *loader, from origin, _ string) { l.failf(from, "%s", why) }}
}

// toggle is a switch whose meaning is more than one option's value.
func toggle(name, help string, apply func(l *loader, from origin, on bool)) flagDef {
	return flagDef{name, "", help, func(l *loader, from origin, text string) {
		if on, err := parseBool(text); err != nil {
			l.failf(from, "%v", err)
		} else {
			apply(l, from, on)
		}
	}}
}

func netConfFlag(name, help string) flagDef {
	return flagDef{name, "FILE", help, func(l *loader, from origin, text string) { l.chooseFile(&l.netConf, from, text) }}
}

const (
	noEtcd  = "etcd is not offered; nodes come from Kubernetes, or from --nodes-file"
	noVPN   = "the tailscale backend is not offered; use --backend=wireguard, or vxlan with --iface=tailscale0"
	oneKnob = "-v sets the log level for everything"
)

// flannelNetConf is where flannel's DaemonSet mounts its ConfigMap.
var flannelNetConf = flannel.NetConfFile

// flanneldFlags are those of flanneld's that are no option's own flag.
var flanneldFlags = []flagDef{
	toggle("ip-masq", "sets `masquerade.ipv4` and `masquerade.ipv6`", func(l *loader, from origin, on bool) {
		l.set("masquerade.ipv4", from.implied(), strconv.FormatBool(on))
		if !l.versioned() { // one complaint is enough
			l.set("masquerade.ipv6", from.implied(), strconv.FormatBool(on))
		}
	}),
	toggle("ip-masq-fully-random-disable", "sets `masquerade.randomPorts` to `none`, "+
		"or to `all` if false", func(l *loader, from origin, on bool) {
		ports := RandomPortsAll
		if on {
			ports = RandomPortsNone
		}
		l.set("masquerade.randomPorts", from, string(ports))
	}),
	toggle("kube-subnet-mgr", "reads `"+flannelNetConf+"` unless another file is named; "+
		"false means etcd, and is refused", func(l *loader, from origin, on bool) {
		l.subnetManager = &chosen{from, strconv.FormatBool(on)}
	}),
	netConfFlag("net-config-path", "reads a `net-conf.json`"),
	alias("kubeconfig-file", "FILE", "node.kubeconfig"),
	{"healthz-port", "PORT", "sets `health.port`, and `health.bind` to all addresses", func(l *loader, from origin, text string) {
		l.set("health.port", from, text)
		// A bind given anywhere holds, as flanneld's --healthz-ip does.
		if text != "0" && l.origins["health.bind"].rank == 0 {
			l.set("health.bind", origin{from.name, rankFile}.implied(), "all")
		}
	}},
	{"healthz-ip", "IP", "sets `health.bind`; " +
		"`0.0.0.0` and `::` mean both families, as in flanneld", func(l *loader, from origin, text string) {
		if text == "" || text == "0.0.0.0" || text == "::" {
			text = "all"
		}
		l.set("health.bind", from, text)
	}},
	noEffect("iptables-resync", "SECONDS", "rules are repaired as soon as a change is seen"),
	noEffect("subnet-lease-renew-margin", "MINUTES", "it is for etcd's leases"),
	noEffect("vmodule", "TEXT", oneKnob),
	noEffect("log_backtrace_at", "TEXT", oneKnob),
	refused("etcd-endpoints", noEtcd),
	refused("etcd-prefix", noEtcd),
	refused("etcd-keyfile", noEtcd),
	refused("etcd-certfile", noEtcd),
	refused("etcd-cafile", noEtcd),
	refused("etcd-username", noEtcd),
	refused("etcd-password", noEtcd),
}

var k3sFlags = []flagDef{
	{"flannel-backend", "NAME", "sets `backend`; `wireguard-native` is `wireguard`, and `none` sets `mode` to `disabled`; " +
		"the suffix `NAME=key=value,...` takes the keys of `Backend`, and is deprecated", (*loader).flannelBackend},
	{"flannel-opt", "OPTIONS", "not a flag of k3s itself: `ipv6-masq` sets `masquerade.ipv6`, and `external-ip` sets `externalIP`; " +
		"each takes `=true` or `=false`; repeat the flag or use commas", (*loader).flannelOpt},
	netConfFlag("flannel-conf", "reads a `net-conf.json`"),
	alias("flannel-iface", "NAME", "node.interfaces"),
	alias("flannel-cni-conf", "FILE", "cni.confFile"),
	alias("node-name", "NAME", "node.name"),
	deprecated("flannel-ipv6-masq", "masquerade.ipv6", "--flannel-opt=ipv6-masq"),
	deprecated("flannel-external-ip", "externalIP", "--flannel-opt=external-ip"),
	refused("vpn-auth", noVPN),
	refused("vpn-auth-file", noVPN),
}

// variables are those with no FLANNELD_ in front.
var variables = []flagDef{
	{"NODE_NAME", "NAME", "sets `node.name`", func(l *loader, from origin, text string) {
		if !l.converting {
			l.set("node.name", from.implied(), text)
		}
	}},
	{"POD_NAME", "NAME", "with `POD_NAMESPACE`, and if no name is given, this Pod's node is ours", func(l *loader, _ origin, text string) {
		if !l.converting {
			l.Config.Node.PodName = text
		}
	}},
	{"POD_NAMESPACE", "NAME", "see `POD_NAME`", func(l *loader, _ origin, text string) {
		if !l.converting {
			l.Config.Node.PodNamespace = text
		}
	}},
	alias("WIREGUARD_KEY_FILE", "FILE", "wireguard.keyFile"),
	noEffect("EVENT_QUEUE_DEPTH", "N", "there is no event queue to overflow"),
	noEffect("CONT_WHEN_CACHE_NOT_READY", "TEXT", "the daemon waits for the Nodes for as long as it takes"),
}

func (l *loader) flannelOpt(from origin, text string) {
	keys := map[string]string{"ipv6-masq": "masquerade.ipv6", "external-ip": "externalIP"}
	for item := range strings.SplitSeq(text, ",") {
		name, setting, given := strings.Cut(item, "=")
		name = strings.ToLower(strings.TrimSpace(name))
		if !given {
			setting = "true"
		}
		if key, ok := keys[name]; ok {
			l.set(key, origin{from.name + "=" + name, from.rank}, setting)
		} else if given || name != "" {
			l.failf(from, "unknown option %q; valid are ipv6-masq and external-ip", document.Shorten(name))
		}
	}
}

func (l *loader) flannelBackend(from origin, text string) {
	name, suffix, _ := strings.Cut(text, "=")
	name = strings.TrimSpace(name)
	if strings.EqualFold(name, "none") {
		l.set("mode", from, string(ModeDisabled))
		if suffix != "" {
			l.failf(from, "none takes no options")
		}
		return
	}
	l.set("backend", from, name)
	if suffix == "" || l.failed["backend"] {
		return
	}
	l.warnf("the options after %s=%s are deprecated; put them under Backend in the file of --flannel-conf", from.name, name)
	for item := range strings.SplitSeq(suffix, ",") {
		if strings.TrimSpace(item) == "" {
			continue
		}
		key, setting, given := strings.Cut(item, "=")
		k, err := findBackendKey(strings.TrimSpace(key))
		if err == nil && !given {
			err = errors.New(k.name + " needs a value: write " + k.name + "=VALUE")
		}
		if err != nil {
			l.failf(from, "%v", err)
			continue
		}
		l.setBackendKey(k, origin{fmt.Sprintf("%s: %s", from.name, k.name), from.rank}, strings.TrimSpace(setting))
	}
}
