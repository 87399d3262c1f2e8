package lab

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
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

// WaitNoFastPath waits until no device has a program, and none but a pod's port the qdisc for one.
func (n *Node) WaitNoFastPath() {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" has nothing of the fast path", func() error {
		for line := range strings.Lines(n.Run("tc", "qdisc")) {
			if !strings.Contains(line, "clsact") || strings.Contains(line, "k3snet-probe") {
				continue
			}
			dev := strings.Fields(line)[4]
			filters := n.Sh("tc filter show dev %[1]s ingress; tc filter show dev %[1]s egress", dev)
			if filters != "" || !strings.HasPrefix(dev, "veth") {
				return errors.New(line + filters)
			}
		}
		if programs := n.TCXPrograms(); len(programs) > 0 {
			return fmt.Errorf("it has the tcx programs %v", programs)
		}
		return nil
	})
}

// TCXPrograms lists those on each device's ingress and then on its egress. It is nil on a kernel without tcx.
func (h *Host) TCXPrograms() (programs map[string][]ebpf.ProgramID) {
	h.Lab.T.Helper()
	h.Must(func() error {
		devices, err := net.Interfaces()
		for _, dev := range devices {
			for _, hook := range []ebpf.AttachType{ebpf.AttachTCXIngress, ebpf.AttachTCXEgress} {
				found, err := link.QueryPrograms(link.QueryOptions{Target: dev.Index, Attach: hook})
				if err != nil {
					continue // no tcx, or the device has gone
				} else if programs == nil {
					programs = map[string][]ebpf.ProgramID{}
				}
				for _, p := range found.Programs {
					programs[dev.Name] = append(programs[dev.Name], p.ID)
				}
			}
		}
		return err
	})
	return programs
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
