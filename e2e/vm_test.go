package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// vmTests also run on Debian's kernel. They must not need the API server.
var vmTests = []string{
	"TestBackendsFromNodesFile/vxlan-dual",
	"TestKernelWireGuard",
	"TestPluginStandsAlone/dual",
	"TestHostPortTakesOverUDPFlows",
	"TestHostPortRulesAreKnownByWhatTheyMatch/nftables",
	"TestFastPath/vxlan-dual-on-ipv4",
	"TestFastPathRestartAndRemoval",
	"TestInstallLoadsBridgeNetfilter",
}

// It runs alone: emulation fills two cores, and crawls when it has to share them.
func TestOlderKernel(t *testing.T) {
	lab.VM{}.Run(t, vmTests...)
}

// flanneld needs the kernel's WireGuard, which the machine's may lack.
func TestOlderKernelBesideFlannel(t *testing.T) {
	lab.VM{Flannel: true}.Run(t, "TestTakeoverOfKernelWireGuard")
}
