package lab

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// EnableFastPath gives the daemon, at its next start, the flag and the
// capability that the chart gives it.
func (n *Node) EnableFastPath() {
	n.Args, n.Caps = append(n.Args, "--fast-path"), append(n.Caps, unix.CAP_SYS_ADMIN)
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
