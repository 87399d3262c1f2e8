// Package dump describes a node's network in text, for a report of a fault. It
// reads the kernel itself, since the image has neither ip nor nft. It opens no
// file that could hold a key or a token.
package dump

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout/conflist"
)

// A reader prints to out, which never fails.
type reader struct {
	conn  *rtnl.Conn
	links []rtnl.Link
	names map[int]string
	out   strings.Builder
}

func (r *reader) line(format string, args ...any) { fmt.Fprintf(&r.out, format+"\n", args...) }

// Files returns the texts by file name. One that could not be read whole ends with the reason.
func Files(ctx context.Context) (map[string]string, error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	r := &reader{conn: conn, names: map[int]string{}}
	var linksErr error
	r.links, linksErr = conn.AllLinks()
	for _, l := range r.links {
		r.names[l.Index] = l.Name
	}
	files := map[string]string{}
	for name, read := range map[string]func() error{
		"settings.yaml":  func() error { return r.settings(ctx) },
		"conflists.txt":  func() error { return r.conflists(ctx) },
		"links.txt":      func() error { return errors.Join(linksErr, r.linksAndAddresses()) },
		"neighbours.txt": r.neighbours,
		"routes.txt":     r.routes,
		"sysctls.txt":    r.sysctls,
		"iptables.txt":   func() error { return r.iptables(ctx) },
		"nftables.txt":   r.nftables,
	} {
		r.out.Reset()
		if err := read(); err != nil {
			r.line("# incomplete: %s", strings.ReplaceAll(err.Error(), "\n", "; "))
		}
		files[name] = r.out.String()
	}
	return files, ctx.Err()
}

func (r *reader) settings(ctx context.Context) error {
	cfg, err := status.FetchConfig(ctx)
	if err != nil {
		return err
	}
	text, err := cfg.Marshal()
	r.out.Write(text)
	return err
}

// conflists gives only the chains of plugins: another network's file may hold credentials.
func (r *reader) conflists(ctx context.Context) error {
	cfg, err := status.FetchConfig(ctx)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(cfg.CNI.ConfDir)
	for _, e := range entries {
		path := filepath.Join(cfg.CNI.ConfDir, e.Name())
		_, conf, _ := conflist.Read(path) // what is no conflist has no plugins
		r.line("%s %v", path, conf.Types())
	}
	return err
}

func (r *reader) linksAndAddresses() error {
	addresses, err := r.conn.Addresses(0)
	byLink := map[int][]string{}
	for _, a := range addresses {
		byLink[a.Link] = append(byLink[a.Link], a.Prefix.String())
	}
	for _, l := range r.links {
		r.line("%d: %s%s", l.Index, l.Name, fields("kind", l.Kind, "up", l.Up, "running", l.Running, "mtu", l.MTU, "mac", l.MAC,
			"master", r.names[l.Master], "qdisc", l.Qdisc, "alias", l.Alias, "promiscuous", l.Promiscuous, "hairpin", l.Port.Hairpin,
			"vni", l.VXLAN.VNI, "port", l.VXLAN.Port, "local", l.VXLAN.Local, "parent", r.names[l.VXLAN.Parent]))
		for _, a := range byLink[l.Index] {
			r.line("    %s", a)
		}
	}
	return err
}

func (r *reader) neighbours() (errs error) {
	for _, l := range r.links {
		if l.Master != 0 {
			continue
		}
		entries, err := r.conn.Neighbours(l.Index)
		errs = errors.Join(errs, err)
		if l.Kind == "vxlan" {
			forwarding, err := r.conn.FDB(l.Index)
			entries, errs = append(entries, forwarding...), errors.Join(errs, err)
		}
		for _, n := range entries {
			r.line("%s%s", n.Addr, fields("dev", l.Name, "mac", n.MAC, "fdb", n.FDB, "via", r.names[n.Via], "permanent", n.Permanent))
		}
	}
	return errs
}

func (r *reader) routes() (errs error) {
	for _, f := range inet.Families {
		rules, err := r.conn.Rules(f)
		errs = errors.Join(errs, err)
		for _, rule := range rules {
			r.line("%s rule %d:%s", f, rule.Priority, fields("not", rule.Inverted, "from", rule.From, "to", rule.To,
				"marked", rule.Marked, "lookup", rule.Table, "rejects", rule.Rejects))
		}
	}
	// A router may hold the whole Internet's.
	const most = 100_000
	seen := 0
	routes, err := r.conn.AllRoutes(func(rtnl.Route) bool { seen++; return seen <= most })
	for _, rt := range routes {
		r.line("%s%s", rt.Dst, fields("via", rt.Gateway, "dev", r.names[rt.Link], "src", rt.Source, "table", rt.Table,
			"metric", rt.Metric, "mtu", rt.MTU, "type", rt.Type, "proto", rt.Protocol, "onlink", rt.OnLink))
	}
	if seen > most {
		err = errors.Join(err, fmt.Errorf("there are over %d routes", most))
	}
	return errors.Join(errs, err)
}

func (r *reader) sysctls() error {
	names := []string{
		"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables", "netfilter/nf_conntrack_count", "netfilter/nf_conntrack_max",
	}
	links := []string{"all", "default"}
	for _, l := range r.links {
		if l.Master == 0 {
			links = append(links, l.Name)
		}
	}
	for _, l := range links {
		names = append(names, sysctl.IPv4(l, "forwarding"), sysctl.IPv4(l, "rp_filter"),
			sysctl.IPv6(l, "forwarding"), sysctl.IPv6(l, "accept_ra"))
	}
	for _, name := range names {
		value, err := sysctl.Get(name)
		if err != nil {
			value = "(absent)"
		}
		r.line("net/%s = %s", name, value)
	}
	return nil
}

func (r *reader) iptables(ctx context.Context) (errs error) {
	for _, tool := range xt.Tools {
		lines, err := tool.Save(ctx)
		errs = errors.Join(errs, err)
		for _, l := range lines {
			if l.Spec == "" {
				r.line("%s -t %s -N %s", tool, l.Table, l.Chain)
			} else {
				r.line("%s -t %s -A %s %s  # %d packets", tool, l.Table, l.Chain, l.Spec, l.Packets)
			}
		}
	}
	legacy, err := xt.ListLegacy(ctx)
	for _, table := range legacy {
		for line := range strings.Lines(table.Rules) {
			if strings.HasPrefix(line, "-P ") {
				r.line("%s -t %s %s", table.Tool, table.Table, strings.TrimSpace(line))
			}
		}
	}
	return errors.Join(errs, err)
}
