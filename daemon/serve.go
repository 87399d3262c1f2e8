package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/pkg/podnet"
)

// stuckAfter is far beyond any pass, even one that waits for iptables' lock.
const stuckAfter = 5 * time.Minute

func (d *daemon) listen(ctx context.Context) error {
	return status.Listen(ctx,
		status.Endpoint{Name: "health", Listener: d.cfg.Health, Handlers: map[string]http.Handler{
			"/livez": http.HandlerFunc(d.livez), "/readyz": http.HandlerFunc(d.readyz), "/healthz": http.HandlerFunc(d.healthz),
		}},
		status.Endpoint{Name: "metrics", Listener: d.cfg.Metrics, Handlers: map[string]http.Handler{"/metrics": d.metrics.handler}},
	)
}

func (d *daemon) socketHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(d.status())
	})
	mux.HandleFunc("GET /config", func(w http.ResponseWriter, _ *http.Request) {
		cfg := *d.cfg
		cfg.WireGuard.PSK = ""
		text, err := cfg.Marshal()
		if err != nil {
			answer(w, []string{err.Error()})
		}
		_, _ = w.Write(text)
	})
	return mux
}

func answer(w http.ResponseWriter, faults []string) {
	if len(faults) > 0 {
		http.Error(w, strings.Join(faults, "\n"), http.StatusServiceUnavailable)
		return
	}
	_, _ = fmt.Fprintln(w, "ok")
}

func (d *daemon) faults(unready bool) (lines []string) {
	for _, c := range d.conditions.Faults(unready) {
		lines = append(lines, c.String())
	}
	if len(lines) == 0 && !d.ready.Load() {
		lines = []string{"starting: waiting for the list of Nodes, and for this node's annotations to appear in it"}
	}
	return lines
}

func (d *daemon) livez(w http.ResponseWriter, _ *http.Request) {
	var faults []string
	if since := d.busySince.Load(); since != nil && time.Since(*since) > stuckAfter {
		faults = []string{"the loop has been stuck since " + since.Format(time.RFC3339)}
	}
	answer(w, faults)
}

func (d *daemon) readyz(w http.ResponseWriter, _ *http.Request) { answer(w, d.faults(true)) }

func (d *daemon) healthz(w http.ResponseWriter, r *http.Request) {
	// flannel's DaemonSet has its liveness probe here. One dead peer must not
	// make the kubelet restart the daemon on every other node.
	if strings.HasPrefix(r.UserAgent(), "kube-probe/") {
		d.livez(w, r)
		return
	}
	answer(w, d.faults(false))
}

func (d *daemon) status() *status.Status {
	s, cfg := d.shown.Load(), d.cfg
	st := &status.Status{
		Version: version.String(), Ready: len(d.faults(true)) == 0, Conditions: d.conditions.List(), Repairs: d.repairs.counts(),
		Peers: []status.Peer{}, Pods: []podnet.Pod{}, Addresses: []status.Range{}, Drops: map[string]uint64{}, RefusedSources: []netip.Addr{},
		Node: status.Self{
			Name: s.name, Mode: string(cfg.Mode), Backend: string(cfg.Backend), AcceptForward: cfg.Firewall.AcceptForward,
			Bridge: cfg.Bridge, CNIBinDir: cfg.CNI.BinDir, CNIConfDir: cfg.CNI.ConfDir, Tunnels: []status.Tunnel{},
			Addresses: []netip.Addr{}, PublicAddresses: []netip.Addr{}, PodCIDRs: []netip.Prefix{},
		},
	}
	p, node := s.plan, &st.Node
	if p == nil {
		return st
	}
	node.Firewall, node.Interface, node.MTU = string(d.firewall.Mode()), p.Uplink.Link().Name, p.MTU
	node.Addresses, node.PublicAddresses, node.PodCIDRs, node.WireGuardKey = p.Offer.Local.List(), p.Offer.Public.List(), p.PodCIDRs, p.Offer.WireGuardKey
	for _, t := range p.Tunnels {
		if dev, ok := s.devices[t.Name]; ok {
			node.Tunnels = append(node.Tunnels, status.Tunnel{
				Name: dev.Name, Path: string(t.Path), Port: t.Port, VNI: t.VNI, MTU: t.MTU, Userspace: s.userspace && t.Path == plan.WireGuard,
			})
		}
	}
	st.FastPath = d.accelerator.status()
	for i := range p.Peers {
		st.Peers = append(st.Peers, d.describePeer(s, &p.Peers[i]))
	}
	// What cannot be read is left out; a condition tells why.
	pods, _ := podnet.List()
	st.Pods = append(st.Pods, pods...)
	usage, _ := podnet.Usage(s.podNode)
	for _, u := range usage {
		st.Addresses = append(st.Addresses, status.Range{PodCIDR: u.CIDR, Used: u.Used, Free: u.Free})
	}
	if drops, err := d.firewall.Drops(); err == nil {
		st.Drops = drops
	}
	st.RefusedSources = append(st.RefusedSources, d.firewall.Refused()...)
	return st
}
