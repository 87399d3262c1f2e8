package daemon

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/podnet"
)

type metrics struct {
	passes  prometheus.Histogram
	handler http.Handler
}

func newMetrics(d *daemon) *metrics {
	m := &metrics{passes: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "k3snet_reconcile_duration_seconds", Help: "Time of one pass of the loop.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 8),
	})}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.passes, prometheus.CollectorFunc(d.collect), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true})
	return m
}

// collect reads all values at the time of the scrape.
func (d *daemon) collect(ch chan<- prometheus.Metric) {
	emit := func(kind prometheus.ValueType, name, help string, value float64, label ...string) {
		var names, values []string
		if len(label) == 2 {
			names, values = label[:1], label[1:]
		}
		ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("k3snet_"+name, help, names, nil), kind, value, values...)
	}
	gauge := func(name, help string, value float64, label ...string) {
		emit(prometheus.GaugeValue, name, help, value, label...)
	}
	counter := func(name, help string, value uint64, label ...string) {
		emit(prometheus.CounterValue, name, help, float64(value), label...)
	}
	bit := map[bool]float64{true: 1}

	s := d.status()
	gauge("build_info", "The daemon's version.", 1, "version", s.Version)
	gauge("ready", "Whether this node can serve pods.", bit[s.Ready])
	for _, c := range s.Conditions {
		gauge("condition", "Whether a health condition holds.", bit[c.OK], "name", c.Name)
	}
	// A counter that appears only with its first event hides that event from
	// rate().
	for _, kind := range []string{"tunnel", "route", "neighbour", "wireguard", "firewall", "forward", "sysctl", "file", "annotation", "bridge", "port", "lease", "hostport"} {
		s.Repairs[kind] += 0
	}
	for kind, n := range s.Repairs {
		counter("repairs_total", "What was found changed and put back.", n, "kind", kind)
	}
	shown := d.shown.Load()
	if shown.plan == nil {
		return
	}

	peers := map[string]float64{}
	for _, p := range s.Peers {
		peers[p.State]++
	}
	for _, state := range status.PeerStates {
		gauge("peers", "Other nodes, by state.", peers[state], "state", state)
	}
	probes := d.prober.Counts()
	for state, result := range map[probe.State]string{probe.OK: "ok", probe.Unknown: "lost", probe.Down: "down", probe.Blocked: "blocked", probe.MTU: "mtu"} {
		counter("probes_total", "Probes of peers, by result.", probes[state], "result", result)
	}
	for _, r := range s.Addresses {
		gauge("addresses_used", "Pod addresses in use.", float64(r.Used), "cidr", r.PodCIDR.String())
		gauge("addresses_free", "Pod addresses left.", float64(r.Free), "cidr", r.PodCIDR.String())
	}
	for _, kind := range firewall.DropKinds {
		counter("dropped_packets_total", "Packets that k3snet's rules dropped.", s.Drops[kind], "kind", kind)
	}
	if loopback, other, err := podnet.HostPortPackets(shown.podNode); err == nil {
		const help = "Packets that opened a connection to a host port on a legacy address."
		counter("hostport_legacy_packets_total", help, loopback, "address", "loopback")
		counter("hostport_legacy_packets_total", help, other, "address", "non-primary")
	}
	if f := s.FastPath; f != nil {
		gauge("fast_path_pods", "Pods on the fast path.", float64(f.Pods))
		gauge("fast_path_shaped_pods", "Pods left out of the fast path for their traffic control.", float64(f.ShapedPods))
		for path, n := range f.Packets {
			counter("fast_path_packets_total", "Packets that skipped netfilter.", n, "path", path)
		}
		counter("fast_path_encapsulated_total", "Packets sent past the VXLAN device.", f.Encapsulated)
		counter("fast_path_decapsulated_total", "Packets received past the VXLAN device.", f.Decapsulated)
		counter("fast_path_leases_total", "Leases granted to flows.", f.Leases)
	}
	counter("route_writes_total", "Routes, neighbours and forwarding entries written or deleted.", d.conn.Writes.Load())
	counter("route_dumps_total", "Kernel tables of links, routes or neighbours that were read whole.", d.conn.Dumps.Load())
}
