package lab

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// EnableFastPath gives the daemon, at its next start, the flag and the
// capabilities that the chart gives it.
func (n *Node) EnableFastPath() {
	n.Args, n.Caps = append(n.Args, "--fast-path"), append(n.Caps, unix.CAP_BPF, unix.CAP_PERFMON)
}

// StartWithoutFastPath undoes EnableFastPath, starts the daemon, and waits until the programs are gone.
func (n *Node) StartWithoutFastPath() {
	n.Lab.T.Helper()
	n.Args = slices.DeleteFunc(n.Args, func(arg string) bool { return arg == "--fast-path" })
	n.Caps = []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW}
	n.StartDaemon()
	n.WaitNoFastPath()
}

// WaitNoFastPath waits until no device has the fast path's qdisc.
func (n *Node) WaitNoFastPath() {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" has no clsact qdisc", func() error {
		if qdiscs := n.Run("tc", "qdisc"); strings.Contains(qdiscs, "clsact") {
			return errors.New(qdiscs)
		}
		return nil
	})
}

// ChangeMAC gives a link another MAC, and has the host announce it.
func (h *Host) ChangeMAC(name string) {
	h.Lab.T.Helper()
	mac := h.Link(name).Attrs().HardwareAddr
	mac[3]++
	h.SetSysctl("net/ipv4/conf/"+name+"/arp_notify", "1")
	h.SetSysctl("net/ipv6/conf/"+name+"/ndisc_notify", "1")
	h.Run("ip", "link", "set", name, "address", mac.String())
}

// FastPathMetric returns a series of the daemon's, such as "pods" or
// `packets_total{path="vxlan"}`, whose name starts with k3snet_fast_path_.
func (n *Node) FastPathMetric(series string) (value float64, err error) {
	text, err := n.Get("http://127.0.0.1:9477/metrics")
	if err != nil {
		return 0, err
	}
	_, rest, found := strings.Cut(text, "\nk3snet_fast_path_"+series+" ")
	if !found {
		return 0, fmt.Errorf("%s has no metric k3snet_fast_path_%s", n.Name, series)
	}
	_, err = fmt.Sscan(rest, &value)
	return value, err
}

// WaitFastPath waits until exactly this many pods take the node's fast path.
func (n *Node) WaitFastPath(pods int) {
	n.Lab.T.Helper()
	n.Lab.Eventually(fmt.Sprintf("%d pods take the fast path on %s", pods, n.Name), func() error {
		have, err := n.FastPathMetric("pods")
		if err == nil && int(have) != pods {
			status, _ := n.Status()
			err = fmt.Errorf("%v do; the status is %s", have, status)
		}
		return err
	})
}
