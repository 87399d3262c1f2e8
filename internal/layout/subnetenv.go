package layout

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
)

// SubnetEnvMark ends our subnet.env, and so tells it from flannel's. Readers pass
// over keys that they do not know.
const SubnetEnvMark = "K3SNET_MANAGED=true\n"

// SubnetEnv renders flannel's subnet.env, for the tools that read it. With no
// cluster CIDR, the node's podCIDR stands in for the network.
func SubnetEnv(clusterCIDRs, podCIDRs []netip.Prefix, mtu int, masquerade bool) string {
	var b strings.Builder
	for _, own := range podCIDRs {
		var networks []string
		for _, c := range clusterCIDRs {
			if c.Addr().Is4() == own.Addr().Is4() {
				networks = append(networks, c.String())
			}
		}
		key := "FLANNEL_"
		if own.Addr().Is6() {
			key += "IPV6_"
		}
		fmt.Fprintf(&b, "%sNETWORK=%s\n", key, cmp.Or(strings.Join(networks, ","), own.String()))
		fmt.Fprintf(&b, "%sSUBNET=%s/%d\n", key, own.Addr().Next(), own.Bits())
	}
	fmt.Fprintf(&b, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n%s", mtu, masquerade, SubnetEnvMark)
	return b.String()
}
