package serve

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/internal/pods"
)

// stuckAfter is far beyond any part's work, even if it waits for iptables' lock.
const stuckAfter = 5 * time.Minute

func (s *Server) plan() *plan.Plan {
	if s.Loop == nil {
		return &plan.Plan{Gate: plan.Gate{Started: true}}
	}
	return s.Loop.Plan()
}

func (s *Server) listen(ctx context.Context) error {
	registry := prometheus.NewRegistry()
	registry.MustRegister(s.Health.Passes, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.CollectorFunc(func(m chan<- prometheus.Metric) { s.measure(ctx, m) }))
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true})
	return listen(ctx,
		endpoint{Name: "health", Listener: s.Config.Health, Handlers: map[string]http.Handler{
			"/livez": http.HandlerFunc(s.livez), "/readyz": http.HandlerFunc(s.readyz), "/healthz": http.HandlerFunc(s.healthz),
		}},
		endpoint{Name: "metrics", Listener: s.Config.Metrics, Handlers: map[string]http.Handler{"/metrics": metrics}},
	)
}

func (s *Server) socketHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(s.status(r.Context()))
	})
	mux.HandleFunc("GET /config", func(w http.ResponseWriter, _ *http.Request) {
		cfg := *s.Config
		cfg.WireGuard.PSK = ""
		text, err := cfg.Marshal()
		if err != nil {
			answer(w, []string{err.Error()})
		}
		_, _ = w.Write(text)
	})
	for part := range s.Loop.Parts {
		if r, ok := part.(status.Responder); ok {
			r.Respond(mux)
		}
	}
	return mux
}

func answer(w http.ResponseWriter, faults []string) {
	if len(faults) > 0 {
		http.Error(w, strings.Join(faults, "\n"), http.StatusServiceUnavailable)
		return
	}
	_, _ = fmt.Fprintln(w, "ok")
}

func unready(g plan.Gate) []string {
	if len(g.Obstacles) == 0 && !g.Ready() {
		return []string{"starting: waiting for the list of Nodes, and for this node's annotations to appear in it"}
	}
	return g.Obstacles
}

func (s *Server) livez(w http.ResponseWriter, _ *http.Request) {
	var faults []string
	if s.Loop != nil {
		if since := s.Loop.BusySince(); time.Since(since) > stuckAfter {
			faults = []string{"the loop has been stuck since " + since.Format(time.RFC3339)}
		}
	}
	answer(w, faults)
}

func (s *Server) readyz(w http.ResponseWriter, _ *http.Request) { answer(w, unready(s.plan().Gate)) }

func (s *Server) healthz(w http.ResponseWriter, r *http.Request) {
	// flannel's DaemonSet has its liveness probe here. One dead peer must not
	// make the kubelet restart the daemon on every other node.
	if strings.HasPrefix(r.UserAgent(), "kube-probe/") {
		s.livez(w, r)
		return
	}
	var faults []string
	for _, c := range s.Health.Conditions.Faults() {
		faults = append(faults, c.String())
	}
	if len(faults) == 0 {
		faults = unready(s.plan().Gate)
	}
	answer(w, faults)
}

func (s *Server) status(ctx context.Context) *status.Status {
	p, cfg := s.plan(), s.Config
	out := &status.Status{
		Version: version.String(), Ready: p.Gate.Ready(), Conditions: s.Health.Conditions.List(), Repairs: s.Health.Repairs.Counts(),
		Peers: []status.Peer{}, Pods: []pods.Pod{}, Addresses: []status.Range{}, Drops: map[string]uint64{}, RefusedSources: []netip.Addr{},
		Node: status.Self{
			Name: p.Name, Mode: string(cfg.Mode), Backend: string(cfg.Backend), AcceptForward: cfg.Firewall.AcceptForward,
			Bridge: cfg.Bridge, CNIBinDir: cfg.CNI.BinDir, CNIConfDir: cfg.CNI.ConfDir, Tunnels: []status.Tunnel{},
			Addresses: []netip.Addr{}, PublicAddresses: []netip.Addr{}, PodCIDRs: []netip.Prefix{},
		},
	}
	n, self := p.Network, &out.Node
	if n == nil {
		return out
	}
	self.Firewall, self.Interface, self.MTU, self.PodCIDRs = n.Pods.Firewall, n.Uplink.Link().Name, n.Pods.MTU, n.PodCIDRs
	self.Addresses, self.PublicAddresses, self.WireGuardKey = n.Offer.Local.List(), n.Offer.Public.List(), n.Offer.WireGuardKey
	for part := range s.Loop.Parts {
		if d, ok := part.(status.Describer); ok {
			d.Describe(ctx, n, out)
		}
	}
	return out
}

// repairKinds are exported from the start: a counter that appears only with its
// first event hides that event from rate().
var repairKinds = []string{
	"tunnel", "route", "neighbour", "wireguard", "firewall", "forward", "sysctl", "file", "annotation",
	"bridge", "port", "lease", "hostport", "shaping", "policy", "multicast",
}

// measure reads all values at the time of the scrape.
func (s *Server) measure(ctx context.Context, m status.Metrics) {
	p, bit := s.plan(), map[bool]float64{true: 1}
	m.Gauge("build_info", "The daemon's version.", 1, "version", version.String())
	m.Gauge("ready", "Whether this node can serve pods, and holds no rollout up.", bit[p.Gate.Ready()])
	for _, c := range s.Health.Conditions.List() {
		m.Gauge("condition", "Whether a health condition holds.", bit[c.OK], "name", c.Name)
	}
	repairs := s.Health.Repairs.Counts()
	for _, kind := range repairKinds {
		repairs[kind] += 0
	}
	for kind, count := range repairs {
		m.Counter("repairs_total", "What was found changed and put back.", count, "kind", kind)
	}
	if p.Network == nil {
		return
	}
	for part := range s.Loop.Parts {
		if meter, ok := part.(status.Meter); ok {
			meter.Measure(ctx, p.Network, m)
		}
	}
}
