package nodefiles

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"k3snet.io/k3snet/pkg/config"
)

// subnetMark tells our subnet.env from flannel's. Readers pass over keys that
// they do not know.
const subnetMark = "K3SNET_MANAGED=true\n"

// SubnetEnv renders flannel's subnet.env, for the tools that read it. With no
// cluster CIDR, the node's podCIDR stands in for the network.
func SubnetEnv(cfg *config.Config, podCIDRs []netip.Prefix, mtu int) []byte {
	var b bytes.Buffer
	for _, own := range podCIDRs {
		var networks []string
		for _, c := range cfg.ClusterCIDRs {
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
	fmt.Fprintf(&b, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n%s", mtu, cfg.Masquerade.For(podCIDRs[0].Addr()), subnetMark)
	return b.Bytes()
}

// OwnsSubnetEnv reports whether k3snet wrote the file at path.
func OwnsSubnetEnv(path string) bool {
	data, _ := os.ReadFile(path)
	return bytes.HasSuffix(data, []byte(subnetMark))
}
