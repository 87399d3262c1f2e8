package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// NIC is a model of network card that qemu emulates.
type NIC struct{ Device, Module string }

// NICs are those that a VM can have, two of each on a cable.
var NICs = []NIC{{"virtio-net-pci", "virtio_net"}, {"e1000", "e1000"}}

// bootNet is the network namespace in which a VM's cards appear.
const bootNet = "/boot-net"

func (c NIC) mac(end int) net.HardwareAddr {
	return net.HardwareAddr{2, 0x1a, 0xb3, 0, byte(slices.Index(NICs, c)), byte(end)}
}

// cables returns qemu's arguments for all NICs, and the files that they name.
// The cables are bridged taps, since only those give virtio its offloads.
func cables(t T) (args []string, files []*os.File) {
	t.Helper()
	h := New(t, Options{}).AddHost("cables")
	h.SetSysctl("net/ipv6/conf/default/disable_ipv6", "1")
	for _, c := range NICs {
		h.Sh("ip link add %s up type bridge mcast_snooping 0", c.Module)
		for end := range 2 {
			name := fmt.Sprint(c.Module, "-", end)
			tap := &netlink.Tuntap{
				LinkAttrs: netlink.LinkAttrs{Name: name}, Mode: netlink.TUNTAP_MODE_TAP, Queues: 1, NonPersist: true,
				Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
			}
			h.Must(func() error { return netlink.LinkAdd(tap) })
			h.own(tap.Fds[0])
			h.Sh("ip link set %s up master %s", name, c.Module)
			args = append(args, "-netdev", fmt.Sprintf("tap,id=%s,fd=%d", name, 3+len(files)),
				"-device", fmt.Sprintf("%s,netdev=%s,mac=%s,romfile=", c.Device, name, c.mac(end)))
			files = append(files, tap.Fds[0])
		}
	}
	return args, files
}

// JoinBy makes a VM's two cards of a model the uplinks of the lab's two nodes. The daemons must not have started.
func (l *Lab) JoinBy(c NIC) {
	l.T.Helper()
	boot, err := os.Open(bootNet)
	l.Must(err)
	defer func() { _ = boot.Close() }()
	l.Router.Run("modprobe", "-a", "virtio_pci", c.Module)
	for end, n := range l.Nodes {
		l.Must(onThread(func() error {
			if err := unix.Setns(int(boot.Fd()), unix.CLONE_NEWNET); err != nil {
				return err
			}
			links, err := netlink.LinkList()
			i := slices.IndexFunc(links, func(link netlink.Link) bool { return slices.Equal(link.Attrs().HardwareAddr, c.mac(end)) })
			if i < 0 {
				return errors.Join(err, fmt.Errorf("the VM has no %s", c.Device))
			}
			return errors.Join(netlink.LinkSetName(links[i], "card"), netlink.LinkSetNsFd(links[i], int(n.net.Fd())))
		}))
		l.T.Cleanup(func() {
			// The next lab finds it as this one did.
			n.KillDaemon()
			name := fmt.Sprint(c.Module, "-", end)
			n.Sh("ip link set card down; ip link set card address %s name %s; ip link set %[2]s netns %s", c.mac(end), name, bootNet)
		})
		n.Addrs = []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("192.168.90.%d/24", end+1)), netip.MustParsePrefix(fmt.Sprintf("fd00:90::%d/64", end+1)),
		}
		n.Must(func() error { return configure("card", n.Addrs) })
	}
	l.WriteNodesFile()
}
