package config

import (
	"fmt"
	"slices"
	"strings"
)

// Help describes the flags, in groups.
func Help() string {
	var b strings.Builder
	line := func(mark, flag, help string) {
		const width = 31
		if len(flag) > width {
			flag += "\n" + strings.Repeat(" ", width+2)
		}
		fmt.Fprintf(&b, "%1s %-*s %s\n", mark, width, flag, help)
	}
	b.WriteString("Configuration:\n")
	for _, f := range ownFlags {
		line("", strings.TrimSpace(dashed(f.name)+" "+f.arg), f.help)
	}
	c := flagDefaults()
	for _, g := range c.groups() {
		fmt.Fprintf(&b, "\n%s:\n", g.title)
		var rest []string
		for _, o := range g.options {
			if !slices.Contains(common, o.key) {
				rest = append(rest, dashed(o.flag)+o.mark())
				continue
			}
			help := o.help
			if d := strings.Join(o.get(), ","); d != "" && d != "0" && d != "false" {
				help += " (" + d + ")"
			}
			line(o.mark(), o.usage(), help)
		}
		wrap(&b, rest)
	}
	b.WriteString("\nflanneld's and k3s's flags and FLANNELD_* variables work too, among them:\n")
	wrap(&b, []string{"--ip-masq", "--kube-subnet-mgr", "--net-config-path", "--kubeconfig-file", "--healthz-port",
		"--flannel-backend", "--flannel-conf", "--flannel-cni-conf", "--flannel-iface", "--flannel-opt=ipv6-masq,external-ip"})
	b.WriteString("\nA switch is turned off with =false. A flag with ... can be repeated.\ndocs/configuration.md describes every flag.\n")
	return b.String()
}

// common are the options that help describes; it only names the others.
var common = []string{
	"mode", "backend", "clusterCIDRs", "mtu", "fastPath",
	"node.name", "node.kubeconfig", "node.nodesFile", "node.interfaces",
	"node.publicIP", "node.podCIDRs", "node.takeover",
	"masquerade.nonMasqueradeCIDRs", "firewall.mode", "networkPolicy", "verbosity",
}

func (o option) mark() string {
	if o.scope == perNode {
		return "*"
	}
	return ""
}

func (o option) usage() string {
	s := strings.TrimSpace(dashed(o.flag) + " " + o.arg)
	if o.kind == kindList {
		s += "..."
	}
	return s
}

func wrap(b *strings.Builder, words []string) {
	line := " "
	for _, word := range words {
		if len(line)+len(word) >= 90 {
			b.WriteString(line + "\n")
			line = " "
		}
		line += " " + word
	}
	if len(words) > 0 {
		b.WriteString(line + "\n")
	}
}
