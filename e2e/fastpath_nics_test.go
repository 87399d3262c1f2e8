//go:build nics

package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/stories"
)

// TestFastPathOverNICs plays stories on Debian's kernel, over cards whose
// drivers, checksums, segmentation and padding are real. It takes too long for CI.
func TestFastPathOverNICs(t *testing.T) {
	if !lab.InVM() {
		// The cloud kernel has no e1000.
		lab.VM{Kernel: "generic", NICs: true}.Run(t, t.Name())
		return
	}
	// With more at once, emulation leaves no connection busy enough for a lease.
	const count, atOnce = 10, 2
	for i, card := range lab.NICs {
		for j, backend := range []string{"vxlan", "host-gw"} {
			t.Run(card.Module+"-"+backend, func(t *testing.T) {
				fast := storyLab(t, backend)
				fast.JoinBy(card)
				th := stories.New(storyLab(t, backend), fast)
				if backend == "vxlan" {
					fast.Nodes[0].WaitLog("passed its self-check")
				}
				th.PlayRandom(uint64(1+count*(2*i+j)), count, atOnce)
			})
		}
	}
}
