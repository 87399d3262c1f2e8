package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
)

// A column is a contender.
type column int

const (
	ours column = iota
	theirs
	limit
	columns
)

// A scale says how a row's two medians are compared.
type scale int

const (
	faster scale = iota // theirs over ours, at least the target
	higher              // ours over theirs, at least the target
	share               // ours over theirs, at most the target
	bound               // ours alone, at most the target
)

type row struct {
	name, unit string
	scale      scale
	target     float64 // zero means none
	// chart is the row's label in the chart, if it is there.
	chart string
	// paired says that the columns' samples were taken side by side, in rounds.
	paired bool

	mu      sync.Mutex
	samples [columns][]float64
}

func (r *row) add(c column, v float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.samples[c] = append(r.samples[c], v)
}

func (r *row) charted(label string) *row {
	r.chart = label
	return r
}

// quantile returns NaN for no samples. It rounds away from the median, so that
// a few samples do not hide their spread.
func quantile(samples []float64, q float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	at := q * float64(len(samples)-1)
	if q > 0.5 {
		at = math.Ceil(at)
	}
	return slices.Sorted(slices.Values(samples))[int(at)]
}

func median(samples []float64) float64 { return quantile(samples, 0.5) }

// ratio compares a column with theirs. Paired samples are compared round by
// round, which takes the machine's drift out.
func (r *row) ratio(c column) float64 {
	over, under := r.samples[c], r.samples[theirs]
	if r.scale == faster {
		over, under = under, over
	}
	if !r.paired {
		return median(over) / median(under)
	}
	ratios := make([]float64, len(over))
	for i := range ratios {
		ratios[i] = over[i] / under[i]
	}
	return median(ratios)
}

func number(v float64) string {
	switch {
	case math.IsInf(v, 1):
		return "never"
	case v == math.Trunc(v) || math.Abs(v) >= 100:
		return fmt.Sprintf("%.0f", v)
	case math.Abs(v) >= 10:
		return fmt.Sprintf("%.1f", v)
	case math.Abs(v) >= 0.1:
		return fmt.Sprintf("%.2f", v)
	}
	return fmt.Sprintf("%.3f", v)
}

func (r *row) cell(c column) string {
	s := r.samples[c]
	switch len(s) {
	case 0:
		return ""
	case 1:
		return number(s[0])
	}
	return fmt.Sprintf("%s [%s-%s]", number(median(s)), number(quantile(s, 0.25)), number(quantile(s, 0.75)))
}

func (r *row) verdict() (ratio, target string) {
	v := r.ratio(ours)
	if r.scale == bound {
		v = median(r.samples[ours])
	} else if !math.IsNaN(v) {
		ratio = fmt.Sprintf("%.2fx", v)
	}
	if r.target == 0 || math.IsNaN(v) {
		return ratio, ""
	}
	met := v >= r.target
	target = fmt.Sprintf("%gx", r.target)
	switch {
	case r.scale == bound:
		met, target = v <= r.target, fmt.Sprintf("at most %g", r.target)
	case r.scale == share:
		met = v <= r.target
	case r.target == 1:
		target = "no slower"
	}
	if met {
		return ratio, target + ": met"
	}
	return ratio, target + ": MISSED"
}

type table struct {
	rows  []*row
	notes []string
}

func (t *table) row(name, unit string, s scale, target float64) *row {
	r := &row{name: name, unit: unit, scale: s, target: target}
	t.rows = append(t.rows, r)
	return r
}

func (t *table) note(format string, args ...any) {
	t.notes = append(t.notes, fmt.Sprintf(format, args...))
}

// format returns the table as aligned Markdown.
func (t *table) format(peer string) string {
	lines := [][]string{{"", "k3snet", peer, "Limit", "Ratio", "Target"}, make([]string, 6)}
	for _, r := range t.rows {
		ratio, target := r.verdict()
		name := r.name
		if r.unit != "" {
			name += ", " + r.unit
		}
		lines = append(lines, []string{name, r.cell(ours), r.cell(theirs), r.cell(limit), ratio, target})
	}
	for c := range lines[0] {
		width := len([]rune(slices.MaxFunc(lines, func(a, b []string) int { return cmp.Compare(len(a[c]), len(b[c])) })[c]))
		lines[1][c] = strings.Repeat("-", max(width, 1))
		for _, line := range lines {
			line[c] = fmt.Sprintf("%-*s", width, line[c])
		}
	}
	var out strings.Builder
	for _, line := range lines {
		fmt.Fprintf(&out, "| %s |\n", strings.Join(line, " | "))
	}
	if len(t.notes) > 0 {
		fmt.Fprintf(&out, "\n%s\n", strings.Join(t.notes, "\n"))
	}
	return out.String()
}
