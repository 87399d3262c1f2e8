// Package flannel has the facts about flannel that k3snet relies on: its names,
// files and annotations. It does nothing. Package rules acts on flanneld's
// firewall rules, and package leftovers on what its plugins made for pods.
package flannel

import (
	"crypto/sha512"
	"encoding/hex"
	"net/netip"
	"strconv"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/layout"
)

// Plugin is the type of flannel's CNI plugin.
const Plugin = "flannel"

// The files.
const (
	SubnetFile  = "/run/flannel/subnet.env"
	KeyFile     = "/run/flannel/wgkey"
	NetConfFile = "/etc/kube-flannel/net-conf.json"
	// StateDir holds a file for each pod that flannel's plugin would delete.
	StateDir = "/var/lib/cni/flannel"
	// K3sConfDir is where k3s's runtime finds its conflist, for as long as k3s runs flannel.
	K3sConfDir = "/var/lib/rancher/k3s/agent/etc/cni/net.d"
)

// WireGuardNames are the WireGuard devices, by family.
var WireGuardNames = [2]string{"flannel-wg", "flannel-wg-v6"}

// VXLANName returns the name of a family's VXLAN device.
func VXLANName(f inet.Family, vni int) string {
	return [2]string{"flannel.", "flannel-v6."}[f] + strconv.Itoa(vni)
}

// IsDevice reports whether a link has the name of one of flannel's, of any backend.
func IsDevice(name string) bool { return strings.HasPrefix(name, "flannel") }

// RouteMetric is the metric of flannel's routes. It names none, so this is the kernel's default.
func RouteMetric(dst netip.Prefix) uint32 { return [2]uint32{0, 1024}[inet.FamilyOf(dst.Addr())] }

// AnnotationPrefix comes before each of the keys below, unless it is configured.
const AnnotationPrefix = "flannel.alpha.coreos.com/"

// The keys of a Node's annotations.
const (
	ManagerKey = "kube-subnet-manager"
	BackendKey = "backend-type"
)

// The keys that exist once for each family.
var (
	PublicIPKeys     = [2]string{"public-ip", "public-ipv6"}
	BackendDataKeys  = [2]string{"backend-data", "backend-v6-data"}
	OverwriteKeys    = [2]string{"public-ip-overwrite", "public-ipv6-overwrite"}
	NodePublicIPKeys = [2]string{"node-public-ip", "node-public-ipv6"}
)

// ReadyReason is the reason with which flanneld clears a Node's NetworkUnavailable.
const ReadyReason = "FlannelIsUp"

// flanneld keeps its rules in two iptables chains, or in two chains of an nftables table per family.
const (
	MasqueradeChain    = "FLANNEL-POSTRTG"
	ForwardChain       = "FLANNEL-FWD"
	NFTMasqueradeChain = "postrtg"
	NFTForwardChain    = "forward"
)

// Tables are flanneld's nftables tables, by family.
var Tables = [2]string{"flannel-ipv4", "flannel-ipv6"}

// podHash is what the reference plugins derive their names from.
func podHash(containerID string) string {
	sum := sha512.Sum512([]byte(layout.Network + containerID))
	return hex.EncodeToString(sum[:12])
}

// PodIFB returns the name of the device that the bandwidth plugin makes for a pod.
func PodIFB(containerID string) string { return "bwp" + podHash(containerID)[:12] }

// PodChains returns a pod's chains in iptables' nat table: portmap's, and the one
// that the bridge plugin makes when it masquerades.
func PodChains(containerID string) []string {
	hash := podHash(containerID)
	return []string{"CNI-DN-" + hash[:21], "CNI-" + hash}
}

// PodChainParents are the chains that jump to PodChains.
var PodChainParents = []string{"CNI-HOSTPORT-DNAT", "POSTROUTING"}

// PortmapTable is where portmap's nftables backend keeps its rules, in each
// family. Each rule has its pod's container ID as its comment.
const PortmapTable = "cni_hostport"
