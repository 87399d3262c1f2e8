package migrate

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/takeover"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// settings are flannel's and ours, side by side.
type settings struct {
	flannel config.Config
	// conflist is set if flannel's ConfigMap has its CNI configuration.
	conflist bool
	ipMasq   bool
	// current is what file holds. merged has flannel's settings on top, and
	// text is what the file is to hold.
	file            mountedFile
	current, merged config.Config
	text            string
	changes         []string
	// inUse is set once a node has been taken over. From then on the file is
	// the operator's.
	inUse bool

	notes    []string
	problems []error
}

// dropsRulesOnExit matches the images of flannel v0.25.0 to v0.26.7.
var dropsRulesOnExit = regexp.MustCompile(`:v?0\.(25\.\d+|26\.[0-7])\b`)

// mountedFile is a key of a ConfigMap.
type mountedFile struct {
	configMap, apiPath, key, text string
	siblings, annotations         map[string]string
}

// mounted reads the file that container c of d sees at name.
func (m *migration) mounted(ctx context.Context, d *daemonSet, c *kube.Container, name string) (mountedFile, error) {
	volumes := d.Spec.Template.Spec.Volumes
	for _, mount := range c.VolumeMounts {
		i := slices.IndexFunc(volumes, func(v kube.Volume) bool { return v.Name == mount.Name && v.ConfigMap != nil })
		rest, below := strings.CutPrefix(path.Clean(name)+"/", path.Clean(mount.MountPath)+"/")
		if i < 0 || !below {
			continue
		}
		source := volumes[i].ConfigMap
		f := mountedFile{
			configMap: d.Namespace + "/" + source.Name,
			apiPath:   kube.Path(d.Namespace, "configmaps", source.Name),
			key:       path.Join(mount.SubPath, rest),
		}
		if j := slices.IndexFunc(source.Items, func(item struct{ Key, Path string }) bool { return item.Path == f.key }); j >= 0 {
			f.key = source.Items[j].Key
		}
		var cm kube.ConfigMap
		if err := m.api.Get(ctx, f.apiPath, &cm); err != nil {
			return f, fmt.Errorf("reading ConfigMap %s: %w", f.configMap, err)
		}
		if text, ok := cm.Data[f.key]; ok {
			f.text, f.siblings, f.annotations = text, cm.Data, cm.Annotations
			return f, nil
		}
	}
	return mountedFile{}, fmt.Errorf("DaemonSet %s does not take %s from a ConfigMap, so migrate cannot read it. "+
		"Move the nodes by hand, as docs/migration.md describes", d, name)
}

// flagValue returns the last value that args give a flag, however it is spelt.
func flagValue(args []string, name string) (value string) {
	for i, arg := range args {
		switch key, v, joined := strings.Cut(arg, "="); {
		case key != "-"+name && key != "--"+name:
		case joined:
			value = v
		case i+1 < len(args):
			value = args[i+1]
		}
	}
	return value
}

// invocation returns a container's arguments and flannel's variables. What
// differs from pod to pod cannot go in a file for all, and is left out.
func invocation(c *kube.Container) (args, environ, left []string) {
	var expand []string
	for _, e := range c.Env {
		flannels := strings.HasPrefix(e.Name, "FLANNELD_")
		if e.ValueFrom == nil {
			expand = append(expand, "$("+e.Name+")", e.Value)
		}
		if flannels && (e.ValueFrom != nil || strings.Contains(e.Value, "$(")) {
			left = append(left, e.Name)
		} else if flannels {
			environ = append(environ, e.Name+"="+e.Value)
		}
	}
	for _, arg := range slices.Concat(c.Command[min(1, len(c.Command)):], c.Args) {
		arg = strings.NewReplacer(expand...).Replace(arg)
		switch {
		case !strings.Contains(arg, "$("):
			args = append(args, arg)
		case strings.HasPrefix(arg, "-") || len(args) == 0:
			left = append(left, arg)
		default:
			left = append(left, args[len(args)-1]+" "+arg)
			args = args[:len(args)-1]
		}
	}
	return args, environ, left
}

func (m *migration) derive(ctx context.Context) (*settings, error) {
	s := &settings{inUse: slices.ContainsFunc(m.nodes, func(n kube.NodeObject) bool { return requested(n) == takeover.Take })}
	flanneld := m.flannel.flanneld()
	args, environ, left := invocation(flanneld)
	for _, setting := range left {
		s.notes = append(s.notes, fmt.Sprintf("flannel's %s differs from pod to pod and is not carried over.", setting))
	}
	confPath := flannel.NetConfFile
	for _, setting := range slices.Concat(environ, args) {
		switch key, value, given := strings.Cut(setting, "="); key {
		case "FLANNELD_NET_CONFIG_PATH":
			confPath = value
		case "FLANNELD_IP_MASQ", "-ip-masq", "--ip-masq":
			on, _ := strconv.ParseBool(value)
			s.ipMasq = on || !given
		}
	}
	netConf, err := m.mounted(ctx, m.flannel, flanneld, cmp.Or(flagValue(args, "net-config-path"), confPath))
	if err != nil {
		return nil, err
	}
	loaded, err := config.FromFlannel(args, environ, []byte(netConf.text))
	if err != nil {
		return nil, fmt.Errorf("flannel's settings in DaemonSet %s and ConfigMap %s: %w", m.flannel, netConf.configMap, err)
	}
	s.flannel = loaded.Config
	s.notes = append(s.notes, loaded.Warnings...)
	if len(flanneld.EnvFrom) > 0 {
		s.notes = append(s.notes, "variables that flannel takes through envFrom are not carried over.")
	}
	if dropsRulesOnExit.MatchString(flanneld.Image) {
		s.notes = append(s.notes, "this flannel deletes its rules when it stops. Until the takeover, some seconds later, the node's pods "+
			"cannot open connections to the outside, and a FORWARD policy of DROP cuts them off. flannel v0.27 or later has no such gap.")
	}

	daemon := &m.ours.Spec.Template.Spec.Containers[0]
	s.file, err = m.mounted(ctx, m.ours, daemon, cmp.Or(flagValue(slices.Concat(daemon.Command, daemon.Args), "config"), "--config"))
	if err != nil {
		return nil, err
	}
	s.current, err = config.Parse([]byte(s.file.text))
	if err != nil {
		return nil, fmt.Errorf("ConfigMap %s: %w", s.file.configMap, err)
	}
	if text, ok := netConf.siblings["cni-conf.json"]; ok {
		s.readConflist(text)
	}
	s.merged, s.text = s.current, s.file.text
	if s.inUse || m.Rollback {
		return s, nil
	}
	s.merge()
	if !reflect.DeepEqual(s.merged, s.current) {
		text, err := s.merged.Marshal()
		if err != nil {
			return nil, fmt.Errorf("flannel's settings do not fit those in ConfigMap %s: %w", s.file.configMap, err)
		}
		before, _ := s.current.Marshal() // it came from a file
		s.text, s.changes = string(text), changedLines(string(before), string(text))
	}
	return s, nil
}

// changedLines returns the lines of a file that are new, under their sections.
func changedLines(before, after string) (changed []string) {
	old := map[[2]string]bool{}
	var section, shown string
	for pass, text := range []string{before, after} {
		for line := range strings.Lines(text) {
			line = strings.TrimRight(line, "\n")
			if !strings.HasPrefix(line, " ") {
				section = line
			}
			switch key := [2]string{section, line}; {
			case pass == 0:
				old[key] = true
			case !old[key]:
				if line != section && shown != section {
					changed = append(changed, section)
				}
				changed, shown = append(changed, line), section
			}
		}
	}
	return changed
}

// readConflist takes what flannel's CNI configuration says about pods.
func (s *settings) readConflist(text string) {
	s.conflist = true
	var list struct {
		Name    string
		Plugins []struct {
			Type, DataDir string
			IPAM          map[string]any
			Delegate      struct {
				Type, Bridge string
				HairpinMode  bool
				PromiscMode  bool
				MTU          int
			}
		}
	}
	refuse := func(format string, args ...any) {
		s.problems = append(s.problems, fmt.Errorf("flannel's cni-conf.json "+format, args...))
	}
	if err := json.Unmarshal([]byte(text), &list); err != nil || len(list.Plugins) == 0 {
		refuse("is not a list of plugins")
		return
	}
	if list.Name != layout.Network {
		refuse("names the network %q; k3snet finds running pods' addresses only under cbr0", list.Name)
	}
	for _, p := range list.Plugins {
		d := p.Delegate
		switch {
		case p.Type == "portmap", p.Type == "bandwidth":
		case p.Type != flannel.Plugin && s.current.CNI.ConfFile != "": // the operator's conflist decides what is chained
		case p.Type != flannel.Plugin:
			refuse("chains the plugin %q, which k3snet's conflist lacks; give a conflist with both in cni.confFile", p.Type)
		case cmp.Or(d.Type, "bridge") != "bridge", p.DataDir != "" && path.Clean(p.DataDir) != flannel.StateDir,
			p.IPAM["dataDir"] != nil, p.IPAM["type"] != nil && p.IPAM["type"] != "host-local":
			refuse("has its own delegate, ipam or dataDir; k3snet adopts only pods of bridge and host-local, in their usual directories")
		default:
			s.flannel.Bridge, s.flannel.MTU = cmp.Or(d.Bridge, layout.Bridge), d.MTU
			s.flannel.HairpinMode = "none"
			if d.HairpinMode {
				s.flannel.HairpinMode = "hairpin-veth"
			} else if d.PromiscMode {
				s.flannel.HairpinMode = "promiscuous-bridge"
			}
			if p.IPAM["routes"] != nil {
				s.notes = append(s.notes, "the routes in flannel's cni-conf.json are not carried over; new pods get default routes.")
			}
		}
	}
}

// merge puts flannel's settings over ours, where flannel has a say.
func (s *settings) merge() {
	c, f := &s.merged, s.flannel
	c.Backend, c.ClusterCIDRs, c.Families = f.Backend, f.ClusterCIDRs, f.Families
	c.Bridge, c.HairpinMode, c.MTU, c.UnderlayMTU = f.Bridge, f.HairpinMode, f.MTU, f.UnderlayMTU
	c.VXLAN.VNI, c.VXLAN.Port, c.VXLAN.GBP, c.VXLAN.DirectRouting = f.VXLAN.VNI, f.VXLAN.Port, f.VXLAN.GBP, f.VXLAN.DirectRouting
	if f.Backend == config.BackendWireGuard {
		w := &c.WireGuard
		w.Port, w.PortV6, w.Mode, w.Keepalive = f.WireGuard.Port, f.WireGuard.PortV6, f.WireGuard.Mode, f.WireGuard.Keepalive
	}
	c.Masquerade.IPv4, c.Masquerade.RandomPorts = f.Masquerade.IPv4, f.Masquerade.RandomPorts
	// --ip-masq is for both families, but says nothing of one that the cluster lacks.
	c.Masquerade.IPv6 = f.Masquerade.IPv6 && f.Families.IPv6
	if !s.ipMasq {
		c.Masquerade.PerFamily = f.Families
		s.notes = append(s.notes, "without --ip-masq flannel has the bridge plugin masquerade each pod, so masquerade stays on. "+
			"Traffic between pods is no longer masqueraded.")
	}
	c.Firewall.AcceptForward, c.BlackholeRoute, c.SetNetworkUnavailable = f.Firewall.AcceptForward, f.BlackholeRoute, f.SetNetworkUnavailable
	// Only in iptables does flannel's accept open a FORWARD chain.
	c.Firewall.AcceptRouted = f.Firewall.AcceptForward && (c.Firewall.AcceptRouted || f.Firewall.Mode != config.FirewallNFTables)
	c.HostPorts = f.HostPorts
	// The manifest has policy on for everyone. Its further settings show that the operator means it.
	if c.NetworkPolicy && !c.NetworkPolicyAudit && len(c.NetworkPolicyRouters) == 0 {
		c.NetworkPolicy = false
		s.notes = append(s.notes, "flannel enforces no NetworkPolicy, so networkPolicy is turned off. Turn it on after the move.")
	}
	if selects(f.Node) && !selects(c.Node) {
		c.Node.Interfaces, c.Node.InterfaceRegexps = f.Node.Interfaces, f.Node.InterfaceRegexps
		c.Node.InterfaceCanReach = f.Node.InterfaceCanReach
	}
}

func selects(n config.Node) bool {
	return len(n.Interfaces) > 0 || len(n.InterfaceRegexps) > 0 || n.InterfaceCanReach.IsValid()
}

// wireDifferences lists the settings that ours needs in order to talk to
// flannel's nodes.
func wireDifferences(ours, flannel config.Config) (fixes []string) {
	need := func(key string, have, want any) {
		if have != want {
			fixes = append(fixes, fmt.Sprintf("%s: %v", key, want))
		}
	}
	if ours.Backend == config.BackendAuto {
		ours.Backend = config.BackendVXLAN
	}
	need("backend", ours.Backend, flannel.Backend)
	need("families.ipv4", ours.Families.IPv4 || !flannel.Families.IPv4, true)
	need("families.ipv6", ours.Families.IPv6 || !flannel.Families.IPv6, true)
	switch flannel.Backend {
	case config.BackendVXLAN:
		need("vxlan.vni", ours.VXLAN.VNI, flannel.VXLAN.VNI)
		need("vxlan.port", ours.VXLAN.Port, flannel.VXLAN.Port)
		need("vxlan.gbp", ours.VXLAN.GBP, flannel.VXLAN.GBP)
	case config.BackendWireGuard:
		need("wireguard.port", ours.WireGuard.Port, flannel.WireGuard.Port)
		need("wireguard.portV6", ours.WireGuard.PortV6, flannel.WireGuard.PortV6)
		need("wireguard.mode", ours.WireGuard.Mode, flannel.WireGuard.Mode)
	default:
	}
	return fixes
}

// addressPins returns the annotations that keep a node on the addresses that
// flannel chose. With no selector flannel follows the default route, where
// k3snet prefers the InternalIP.
func addressPins(n kube.NodeObject, c config.Config) map[string]string {
	pins := map[string]string{}
	for f, key := range flannel.PublicIPKeys {
		pin := c.AnnotationPrefix + flannel.NodePublicIPKeys[f]
		public, err := netip.ParseAddr(n.Annotations[c.AnnotationPrefix+key])
		chosenByOperator := selects(c.Node) || n.Annotations[pin] != "" || n.Annotations[c.AnnotationPrefix+flannel.OverwriteKeys[f]] != ""
		if err != nil || public.IsUnspecified() || chosenByOperator {
			continue
		}
		for _, a := range n.Status.Addresses {
			if internal, err := netip.ParseAddr(a.Address); err == nil && a.Type == "InternalIP" && internal.Is4() == public.Is4() {
				if internal != public {
					pins[pin] = public.String()
				}
				break
			}
		}
	}
	return pins
}
