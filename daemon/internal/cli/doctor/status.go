package doctor

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// PrintStatus writes the daemon's account of the node, for people.
func PrintStatus(w io.Writer, s *status.Status) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(terminal.Plain(cell), "-")
		}
		_, _ = fmt.Fprintln(t, strings.Join(cells, "\t")) // Flush reports errors
	}
	gap := func() { _, _ = fmt.Fprintln(t) }

	n := s.Node
	row("Node", n.Name+", "+map[bool]string{true: "ready", false: "NOT READY"}[s.Ready])
	row("Daemon", fmt.Sprintf("%s, mode %s, backend %s, firewall %s", s.Version, n.Mode, n.Backend, cmp.Or(n.Firewall, "-")))
	if n.Interface != "" {
		uplink := n.Interface + " " + join(n.Addresses)
		if public := join(n.PublicAddresses); public != "" && public != join(n.Addresses) {
			uplink += ", public " + public
		}
		row("Uplink", uplink)
		row("Bridge", fmt.Sprintf("%s, MTU %d", n.Bridge, n.MTU))
	}
	for _, r := range s.Addresses {
		free := fmt.Sprint(r.Free)
		if r.Free > 2e9 {
			free = "billions"
		}
		row("Pod range", fmt.Sprintf("%s, %d used, %s free", r.PodCIDR, r.Used, free))
	}
	for _, tunnel := range n.Tunnels {
		text := fmt.Sprintf("%s, %s, UDP %d, MTU %d", tunnel.Name, tunnel.Path, tunnel.Port, tunnel.MTU)
		if tunnel.Userspace {
			text += ", in the daemon"
		}
		row("Tunnel", text)
	}
	if n.WireGuardKey != "" {
		row("Public key", n.WireGuardKey)
	}
	if f := s.FastPath; f != nil {
		row("Fast path", fmt.Sprintf("%d pods, %d left out as shaped; packets: %d local, %d vxlan, %d direct",
			f.Pods, f.ShapedPods, f.Packets["local"], f.Packets["vxlan"], f.Packets["direct"]))
		for _, limit := range f.Limits {
			row("Fast path", limit)
		}
	}
	if p := s.Policy; p != nil {
		text := fmt.Sprintf("%d policies; pods: %d selected, %d free, %d closed; watching %s", p.Policies, p.Selected, p.Free, p.Closed, p.Watching)
		row("Policy", text+map[bool]string{true: "; AUDIT ONLY"}[p.Audit])
	}
	for _, b := range s.BGP {
		text := cmp.Or(b.Reason, "connecting")
		if b.Established {
			text = "established, announces " + cmp.Or(join(b.Announced), "nothing") + map[bool]string{false: "; no graceful restart"}[b.Graceful]
		}
		row("BGP", fmt.Sprintf("%s, AS %d: %s", b.Peer, b.ASN, text))
	}
	if len(s.Groups) > 0 {
		row("Multicast", join(s.Groups))
	}
	for _, c := range s.Conditions {
		if !c.OK {
			row("FAULT", c.String())
		}
	}

	if gap(); len(s.Peers) == 0 {
		row("No peers.")
	} else {
		row("PEER", "POD RANGE", "PATH", "ENDPOINT", "STATE", "NOTE")
	}
	for _, p := range s.Peers {
		note := p.Reason
		if p.Flannel {
			note = strings.TrimSuffix("runs flannel; "+note, "; ")
		}
		if len(p.Routes) == 0 || p.State == status.PeerSkipped {
			row(p.Name, "", "", "", p.State, note)
			note = ""
		}
		noted := notedRoute(p)
		for i, r := range p.Routes {
			endpoint := ""
			if r.Endpoint.IsValid() {
				endpoint = r.Endpoint.String()
			}
			row(p.Name, r.PodCIDR.String(), r.Path, endpoint, r.State, map[bool]string{true: note}[i == noted])
		}
	}

	if gap(); len(s.Pods) == 0 {
		row("No pods.")
	} else {
		row("POD", "ADDRESSES", "VETH", "HOST PORTS")
	}
	for _, p := range s.Pods {
		name := strings.TrimPrefix(p.Namespace+"/"+p.Name, "/")
		row(cmp.Or(name, fmt.Sprintf("%.12s", p.ContainerID)), join(p.Addresses), p.HostVeth, join(p.HostPorts))
	}
	return t.Flush()
}

// notedRoute returns the index of the route that a peer's reason speaks of.
func notedRoute(p status.Peer) int {
	words := strings.Fields(strings.ReplaceAll(p.Reason, ",", " "))
	for _, fits := range []func(status.Route) bool{
		func(r status.Route) bool { return r.State == p.State && p.State != "ok" },
		func(r status.Route) bool {
			return r.Path == string(plan.VXLAN) && slices.Contains(words, r.Endpoint.String())
		},
		func(r status.Route) bool { return r.Path == string(plan.VXLAN) },
	} {
		if i := slices.IndexFunc(p.Routes, fits); i >= 0 {
			return i
		}
	}
	return 0
}

func join[T fmt.Stringer](list []T) string {
	texts := make([]string, len(list))
	for i, v := range list {
		texts[i] = v.String()
	}
	return strings.Join(texts, ", ")
}
