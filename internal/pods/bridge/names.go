package bridge

import (
	"crypto/sha512"
	"encoding/hex"
	"math/rand/v2"
	"net/netip"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

const (
	vethPrefix = "veth"
	ifbPrefix  = "k3sb"
	hashDigits = 11 // what is left of a link's name
)

// VethName returns the name of the host's end of an attachment's veth.
func VethName(containerID, ifName string) string {
	sum := sha512.Sum512([]byte(containerID + "/" + ifName))
	return vethPrefix + hex.EncodeToString(sum[:6])[:hashDigits]
}

// IsPodName reports whether VethName could have returned name.
func IsPodName(name string) bool { return hasHash(name, vethPrefix, hashDigits) }

// IsBridgePluginName reports whether the bridge plugin could have named a veth so.
func IsBridgePluginName(name string) bool { return hasHash(name, vethPrefix, 8) }

// HasVethPrefix reports whether some plugin could have given a pod's veth this name.
func HasVethPrefix(name string) bool { return strings.HasPrefix(name, vethPrefix) }

func hasHash(name, prefix string, digits int) bool {
	hash, ok := strings.CutPrefix(name, prefix)
	return ok && len(hash) == digits && strings.Trim(hash, "0123456789abcdef") == ""
}

// IFBName returns the name of the device that shapes what a pod sends.
func IFBName(veth string) string { return ifbPrefix + strings.TrimPrefix(veth, vethPrefix) }

// VethOf returns the name of the veth that l shapes, if l is an IFB of ours.
func VethOf(l rtnl.Link) (string, bool) {
	return vethPrefix + strings.TrimPrefix(l.Name, ifbPrefix), l.Kind == "ifb" && hasHash(l.Name, ifbPrefix, hashDigits)
}

// DeriveMAC returns the MAC of the pod or gateway that has address a. A pod
// that inherits an address then fits what its neighbours have cached.
func DeriveMAC(a netip.Addr) inet.MAC {
	b := a.AsSlice()
	if a.Is4() {
		return inet.MAC{0x0e, 0x6b, b[0], b[1], b[2], b[3]}
	}
	sum := sha512.Sum512(b)
	return inet.MAC{0x1e, sum[0], sum[1], sum[2], sum[3], sum[4]}
}

// RandomMAC returns a local unicast address, as the kernel makes them up.
func RandomMAC() inet.MAC {
	n := rand.Uint64()
	return inet.MAC{byte(n)&^1 | 2, byte(n >> 8), byte(n >> 16), byte(n >> 24), byte(n >> 32), byte(n >> 40)}
}

// IsDerivedMAC reports whether a MAC belongs to some IPv4 address.
func IsDerivedMAC(mac inet.MAC) bool { return mac == DeriveMAC(netip.AddrFrom4([4]byte(mac[2:]))) }

func linkLocal(mac inet.MAC) netip.Prefix { return netip.PrefixFrom(mac.LinkLocal(), 64) }
