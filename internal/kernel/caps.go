package kernel

import (
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// HasNetAdmin is false only if the kernel says that CAP_NET_ADMIN is missing.
func HasNetAdmin() bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	return err != nil || data[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}

// HasWireGuard reports whether the kernel has it, or can load it.
func HasWireGuard() bool {
	_, err := netlink.GenlFamilyGet("wireguard")
	return err == nil
}
