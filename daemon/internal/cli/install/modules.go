package install

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/files"
)

// LoadModules loads br_netfilter. The kernel loads every other module that
// k3snet needs by itself, when the first link, rule or qdisc asks for it.
func LoadModules() error {
	if bridgeNetfilterLoaded() {
		return nil
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("load br_netfilter: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq("br_netfilter")
	if err != nil {
		return fmt.Errorf("load br_netfilter: %w", err)
	}
	// Asked for an unknown link by a caller with CAP_SYS_MODULE, the kernel
	// runs the host's modprobe on that name (dev_load), and then answers that
	// there is no such link. The host's modprobe knows its own paths,
	// compression and blacklist, which one in our image would not.
	_ = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
	if !bridgeNetfilterLoaded() {
		return errors.New("the module br_netfilter is not loaded, so Services will fail between pods of one node: " +
			"run `modprobe br_netfilter` on the host, and list it in /etc/modules-load.d")
	}
	return nil
}

func bridgeNetfilterLoaded() bool {
	// Built into the kernel, it has the sysctls and no entry in /sys/module.
	return files.Exists("/proc/sys/net/bridge/bridge-nf-call-iptables") || files.Exists("/sys/module/br_netfilter")
}
