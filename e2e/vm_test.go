package e2e

import (
	"os"
	"slices"
	"strings"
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
	"TestServicesOfIPVS",
}

// slowVMTests run only with $K3SNET_VM.
var slowVMTests = []string{"TestUplinkIsAVLANOnABond", "TestSCTPHostPorts"}

// It runs alone: emulation fills two cores, and crawls when it has to share them.
func TestOlderKernel(t *testing.T) {
	switch which := os.Getenv("K3SNET_VM"); which {
	case "":
		lab.VM{}.Run(t, vmTests...)
	case "all":
		lab.VM{}.Run(t, slices.Concat(vmTests, slowVMTests)...)
	case "5.10":
		needsNewer := func(name string) bool { return strings.Contains(name, "FastPath") }
		lab.VM{Kernel: which}.Run(t, slices.DeleteFunc(slices.Concat(vmTests, slowVMTests), needsNewer)...)
	default:
		t.Fatalf("K3SNET_VM is %q, and must be all or 5.10", which)
	}
}

// flanneld needs the kernel's WireGuard, which the machine's may lack.
func TestOlderKernelBesideFlannel(t *testing.T) {
	lab.VM{Flannel: true}.Run(t, "TestTakeoverOfKernelWireGuard")
}
