package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"slices"
)

// drawChart shows, on a logarithmic axis, how many times better than the peer
// k3snet and the limit are.
func drawChart(rows []*row, peer string) []byte {
	const left, right, top, step, doublings = 290.0, 60.0, 56.0, 24.0, 7
	const width = 860.0
	rows = slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.chart == "" || math.IsNaN(r.ratio(ours)) })
	bottom := top + step*float64(len(rows))
	x := func(times float64) float64 {
		return left + (width-left-right)*min(max(math.Log2(times), 0), doublings)/doublings
	}
	var out bytes.Buffer
	draw := func(format string, args ...any) { fmt.Fprintf(&out, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" font-family="sans-serif" font-size="13">`, width, bottom+30)
	draw(`<rect width="100%%" height="100%%" fill="white"/>`)
	draw(`<text x="12" y="24" font-size="16" font-weight="bold">Times better than %s</text>`, peer)
	draw(`<text x="12" y="42" fill="#555">Blue: k3snet. Grey: the limit.</text>`)
	for i := range doublings + 1 {
		at := x(float64(int(1) << i))
		draw(`<path d="M%.1f %gV%g" stroke="#ddd"/><text x="%.1[1]f" y="%[4]g" text-anchor="middle" fill="#555">%dx</text>`, at, top, bottom, bottom+18, 1<<i)
	}
	for i, r := range rows {
		better := func(ratio float64) float64 {
			if r.scale == share {
				return 1 / ratio
			}
			return ratio
		}
		y, times := top+step*float64(i), better(r.ratio(ours))
		end := x(times)
		draw(`<text x="%g" y="%g" text-anchor="end">%s</text>`, left-8, y+16, html.EscapeString(r.chart))
		if best := better(r.ratio(limit)); !math.IsNaN(best) {
			draw(`<rect x="%g" y="%g" width="%.1f" height="18" fill="#d5d9de"/>`, left, y+3, x(best)-left)
			end = max(end, x(best))
		}
		draw(`<rect x="%g" y="%g" width="%.1f" height="12" fill="#2563c9"/>`, left, y+6, x(times)-left)
		draw(`<text x="%.1f" y="%g" fill="#2563c9">%.1fx</text>`, end+6, y+16, times)
	}
	draw(`</svg>`)
	return out.Bytes()
}
