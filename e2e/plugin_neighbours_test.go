package e2e

import (
	"errors"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// addBridgePod makes a pod on cni0 with the reference plugins.
func (n *pluginNode) addBridgePod(network, subnet string) *lab.Pod {
	n.t.Helper()
	n.InstallPlugin(lab.ReferencePlugin(n.t, "bridge"), lab.ReferencePlugin(n.t, "host-local"))
	p := n.NewPod(network)
	var err error
	p.Conf, err = libcni.NetworkConfFromBytes([]byte(n.json(keys{"cniVersion": "1.0.0", "name": network,
		"plugins": []keys{{"type": "bridge", "isDefaultGateway": true, "ipam": keys{"type": "host-local", "subnet": subnet}}}})))
	n.Lab.Must(err)
	n.Lab.Must(p.Add())
	return p
}

// gVisor and KubeVirt take the address off the pod's link.
func TestRepairKeepsLeasesOfPodsThatShowNoAddress(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	sandboxed := n.addBridgePod("cbr0", "10.42.1.0/24")
	sandboxed.Sh("ip addr flush dev eth0")
	n.Sh("touch -d '1 day ago' %s10.*", pluginLeases)
	node := n.playDaemon()
	n.crash(n.AddPod("ours"))
	n.repair(node, "lease")
	n.gc(sandboxed)
	n.wantLeases(sandboxed)

	n.Sh("ip link del %s", sandboxed.Result.Interfaces[1].Name)
	n.repair(node, "lease")
	n.wantLeases()
}

func TestAnotherNetworksBridgeIsNotRenumbered(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	theirs := n.addBridgePod("crio", "10.85.0.0/16")
	node := n.playDaemon()
	before := n.Kernel()
	if _, err := n.tryRepair(node); err == nil || !strings.Contains(err.Error(), theirs.Result.Interfaces[1].Name) {
		t.Fatalf("Repair gave %v, want an error that names the port", err)
	}
	wantCNIError(t, n.NewPod("p").Add(), types.ErrInternal, "10.85.0.1/16", "delete those pods")
	n.Lab.Must(errors.Join(n.Kernel().Equal(before), theirs.Del()))
	n.repair(node, "bridge")

	// Nor may a second network of ours take a gateway away.
	p := n.AddPod("p")
	second := func(name, bridge, subnet string) error {
		return n.call("ADD", n.conf(keys{"name": name, "bridge": bridge, "podCIDRs": []string{subnet}}), n.NewPod(name))
	}
	wantCNIError(t, second("second", "", "10.50.0.0/24"), types.ErrInvalidNetworkConfig, `"bridge" of its own`)
	n.Lab.Must(second("second", "cni1", "10.50.0.0/24"))
	wantCNIError(t, second("third", "cni1", "10.60.0.0/24"), types.ErrInternal, "another network")
	n.Lab.Must(second("second", "cni1", "10.60.0.0/24"))
	n.Lab.Must(p.Check())
}
