package status

import (
	"context"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// Health is what the loop records of the parts. It is safe for concurrent use.
type Health struct {
	Conditions Conditions
	Repairs    Repairs
	Passes     prometheus.Histogram
}

// NewHealth returns one with nothing recorded.
func NewHealth() *Health {
	return &Health{Passes: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "k3snet_reconcile_duration_seconds", Help: "Time of one pass of the loop.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 8),
	})}
}

// Meter is a part that has metrics. It is called at each scrape, on any goroutine.
type Meter interface {
	Measure(ctx context.Context, n *plan.Network, m Metrics)
}

// Metrics takes the values of one scrape. Their names get "k3snet_" in front, and
// each label is given as its name and then its value.
type Metrics chan<- prometheus.Metric

// Gauge adds a value that goes up and down.
func (m Metrics) Gauge(name, help string, value float64, label ...string) {
	m.add(prometheus.GaugeValue, name, help, value, label)
}

// Counter adds a value that only grows.
func (m Metrics) Counter(name, help string, value uint64, label ...string) {
	m.add(prometheus.CounterValue, name, help, float64(value), label)
}

func (m Metrics) add(kind prometheus.ValueType, name, help string, value float64, label []string) {
	var names, values []string
	for pair := range slices.Chunk(label, 2) {
		names, values = append(names, pair[0]), append(values, pair[1])
	}
	m <- prometheus.MustNewConstMetric(prometheus.NewDesc("k3snet_"+name, help, names, nil), kind, value, values...)
}
