package kernel

import "golang.org/x/sys/unix"

// HasNetAdmin is false only if the kernel says that CAP_NET_ADMIN is missing.
func HasNetAdmin() bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	return err != nil || data[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}
