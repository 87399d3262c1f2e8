package bridge

import (
	"crypto/sha512"
	"encoding/hex"
	"net"
	"net/netip"
	"strings"
)

const (
	vethPrefix = "veth"
	ifbPrefix  = "k3sb"
	hashDigits = 11 // what is left of a link's name
	aliasStart = "k3snet:"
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

func hasHash(name, prefix string, digits int) bool {
	hash, ok := strings.CutPrefix(name, prefix)
	return ok && len(hash) == digits && strings.Trim(hash, "0123456789abcdef") == ""
}

// IFBName returns the name of the device that shapes what a pod sends.
func IFBName(veth string) string { return ifbPrefix + strings.TrimPrefix(veth, vethPrefix) }

// VethOf returns the name of the veth that l shapes, if l is an IFB of ours.
func (l Link) VethOf() (string, bool) {
	return vethPrefix + strings.TrimPrefix(l.Name, ifbPrefix), l.Kind == "ifb" && hasHash(l.Name, ifbPrefix, hashDigits)
}

// Mark says whose port a veth is. It is kept in the link's alias, where it
// outlives every file, and it is the last thing that an ADD writes: a port
// without one is still being set up, or is not ours.
type Mark struct {
	Bridge, IfName, ContainerID string
}

// No link name or container ID can hold a colon.
func (m Mark) alias() string { return aliasStart + m.Bridge + ":" + m.IfName + ":" + m.ContainerID }

// Mark returns the port's mark, if it has one.
func (l Link) Mark() (Mark, bool) {
	rest, ok := strings.CutPrefix(l.Alias, aliasStart)
	fields := strings.Split(rest, ":")
	if !ok || l.Kind != "veth" || len(fields) != 3 {
		return Mark{}, false
	}
	return Mark{Bridge: fields[0], IfName: fields[1], ContainerID: fields[2]}, true
}

// DeriveMAC returns the MAC of the pod or gateway that has address a. A pod
// that inherits an address then fits what its neighbours have cached.
func DeriveMAC(a netip.Addr) net.HardwareAddr {
	b := a.AsSlice()
	if a.Is4() {
		return net.HardwareAddr{0x0e, 0x6b, b[0], b[1], b[2], b[3]}
	}
	sum := sha512.Sum512(b)
	return append(net.HardwareAddr{0x1e}, sum[:5]...)
}
