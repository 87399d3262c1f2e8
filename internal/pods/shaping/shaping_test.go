package shaping

import (
	"math"
	"testing"
)

func TestBurst(t *testing.T) {
	const derived = 31250 // 25 ms at 10 Mbit/s
	for given, want := range map[uint64]uint64{0: derived, math.MaxInt32: derived, math.MaxUint32: derived, 1e9: derived, 800_000: 100_000, 8: 3128} {
		if got := (Limit{Rate: 10e6, Burst: given}).bucket(1500).Burst; got != want {
			t.Errorf("a burst of %d bits gave %d bytes, want %d", given, got, want)
		}
	}
}

// A bucket that is smaller than a frame would drop every full-sized packet.
func TestEveryRatePassesAFrame(t *testing.T) {
	for rate := uint64(MinRate); rate <= MaxRate; rate *= 10 {
		for _, mtu := range []int{576, 1500, 9000} {
			q := Limit{Rate: rate, Burst: math.MaxUint32}.bucket(mtu)
			if bytes := float64(q.Ticks()) * 64e-9 * float64(q.Rate); bytes < float64(mtu+14) || q.Queue < 64<<10 {
				t.Errorf("rate %d, MTU %d: a bucket of %.0f bytes and a queue of %d", rate, mtu, bytes, q.Queue)
			}
		}
	}
}
