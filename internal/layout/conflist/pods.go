package conflist

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/layout"
)

// bridgeKeys are the settings that k3snet's plugin shares with the bridge plugin.
type bridgeKeys struct {
	Type, Bridge string
	MTU          json.Number
	PromiscMode  bool
}

// firstPlugin is the entry that gives a pod its interface.
type firstPlugin struct {
	bridgeKeys
	// Delegate and SubnetFile are flannel's.
	Delegate   bridgeKeys
	SubnetFile string
	// PodCIDRs are k3snet's, and IPAM has host-local's.
	PodCIDRs []string
	IPAM     struct {
		Subnet string
		Ranges [][]struct{ Subnet string }
	}
}

// first leaves out what it cannot read. The plugin will say what is wrong with that.
func first(text []byte) (p firstPlugin) {
	var list struct{ Plugins [1]json.RawMessage }
	if json.Unmarshal(text, &list) == nil && list.Plugins[0] != nil {
		text = list.Plugins[0]
	}
	_ = json.Unmarshal(text, &p)
	return p
}

// FlannelBridge returns the bridge on which flannel's plugin would put the pods,
// or none if the configuration does not have it do that.
func FlannelBridge(text []byte) string {
	if p := first(text); p.Type == flannel.Plugin && cmp.Or(p.Delegate.Type, "bridge") == "bridge" {
		return cmp.Or(p.Delegate.Bridge, layout.Bridge)
	}
	return ""
}

// Differences lists where a user's configuration and the daemon's settings do not
// fit together, each with its fix. Of other plugins than k3snet's, flannel's and
// bridge it knows nothing.
func Differences(text []byte, node layout.PodSettings, subnetFile string) (found []string) {
	differs := func(wrong bool, format string, args ...any) {
		if wrong {
			found = append(found, fmt.Sprintf(format, args...))
		}
	}
	p := first(text)
	keys, subnets := p.bridgeKeys, p.PodCIDRs
	subnets = append(subnets, p.IPAM.Subnet)
	for _, r := range slices.Concat(p.IPAM.Ranges...) {
		subnets = append(subnets, r.Subnet)
	}
	switch p.Type {
	case "k3snet":
	case "bridge":
		keys.Bridge, keys.MTU = cmp.Or(keys.Bridge, layout.Bridge), cmp.Or(keys.MTU, "1500")
	case flannel.Plugin:
		reads := filepath.Clean(cmp.Or(p.SubnetFile, flannel.SubnetFile))
		differs(reads != filepath.Clean(subnetFile), "it reads %.200s, which the daemon does not write: set subnetFile to that", reads)
		keys, subnets = p.Delegate, nil
		keys.Bridge = FlannelBridge(text)
	default:
		return nil
	}

	for _, s := range subnets {
		if subnet, err := netip.ParsePrefix(s); err == nil && !inet.Covers(node.PodCIDRs, subnet) {
			differs(true, "its pods get addresses from %s, which other nodes have no route to: change that to %v", subnet, node.PodCIDRs)
			break
		}
	}
	differs(keys.Bridge != "" && keys.Bridge != node.Bridge,
		"its pods go on the bridge %.40s, and the daemon's is %s: set bridge: %.40[1]s", keys.Bridge, node.Bridge)
	mtu, _ := keys.MTU.Int64()
	differs(mtu > int64(node.MTU), `its pods get the MTU %d, where %d fits: give it "mtu": %[2]d`, mtu, node.MTU)
	differs(keys.PromiscMode && node.HairpinMode != "promiscuous-bridge",
		"it has promiscMode, which the daemon turns off: set hairpinMode: promiscuous-bridge")
	return found
}
