package pods

import (
	"net/netip"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// SetLoopback raises or lowers lo in a pod, as the loopback plugin does.
func SetLoopback(netns string, up bool) error {
	return inPod(netns, func(c *rtnl.Conn) error { return bridge.SetLoopback(c, up) })
}

// Loopback reports whether lo is up in a pod, and its addresses.
func Loopback(netns string) (up bool, addresses []netip.Prefix, err error) {
	err = inPod(netns, func(c *rtnl.Conn) error {
		lo, err := c.LinkByName("lo")
		if err != nil {
			return err
		}
		up = lo.Up
		all, err := c.Addresses(lo.Index)
		for _, a := range all {
			addresses = append(addresses, a.Prefix)
		}
		return err
	})
	return up, addresses, err
}

func inPod(netns string, f func(*rtnl.Conn) error) error {
	ns, err := openNetNS(netns)
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(f)
}
