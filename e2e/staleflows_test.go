package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// startMasqueradedFlow sends UDP from a pod to dst, where nobody need be yet. The
// function that it returns waits until the same flow keeps the pod's address.
func startMasqueradedFlow(from *lab.Pod, f lab.Family, dst netip.Addr) (waitMended func()) {
	l := from.Lab
	l.T.Helper()
	conn, err := from.Dial("udp", netip.AddrPortFrom(dst, lab.Port).String())
	l.Must(err)
	l.Eventually("the flow is masqueraded", func() error {
		_, _ = conn.Write([]byte("early"))
		_, err := from.Node.Try("sh", "-c", fmt.Sprintf("conntrack -L -p udp --src-nat -d %s | grep udp", dst))
		return err
	})
	return func() {
		l.T.Helper()
		l.Eventually("the same flow keeps its source", func() error {
			_ = conn.SetDeadline(time.Now().Add(time.Second))
			_, _ = conn.Write([]byte("late"))
			buf := make([]byte, 200)
			n, err := conn.Read(buf)
			if err == nil && !strings.Contains(string(buf[:n]), from.IP(f).String()) {
				return fmt.Errorf("answer: %q", buf[:n])
			}
			return err
		})
	}
}

func TestFlowThatBeganBeforeItsPeerWasKnown(t *testing.T) {
	t.Parallel()
	for _, backends := range [][2]string{{"vxlan", "vxlan"}, {"host-gw", "host-gw"}, {"auto", "auto"}, {"vxlan", "host-gw"}} {
		t.Run(backends[0]+"-to-"+backends[1], func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 1, API: true, Stack: lab.Dual, Args: []string{"--backend=" + backends[0], "--flannel-opt=ipv6-masq"}})
			n1, n2 := l.Nodes[0], l.AddNode(lab.NodeOptions{Unlisted: true, NoDaemon: true})
			var waits []func()
			for _, f := range l.Families() {
				waits = append(waits, startMasqueradedFlow(n1.Pod(), f, n2.Gateway(f).Next()))
			}
			// A Node has its podCIDR some time before its daemon publishes.
			n2.Register()
			n1.WaitStatus("it has published nothing yet")
			n2.Args = []string{"--backend=" + backends[1], "--flannel-opt=ipv6-masq"}
			n2.StartDaemon()
			l.WaitMesh()
			for _, waitMended := range waits {
				waitMended()
			}
		})
	}
}

func TestFlowThatBeganWhileThePodSetWasDamaged(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n := l.Nodes[0]
	l.WaitMesh()
	n.StopDaemon()
	n.NFT("flush set inet k3snet pods4")
	waitMended := startMasqueradedFlow(n.Pod(), lab.V4, l.Nodes[1].Pod().IP(lab.V4))
	n.StartDaemon()
	waitMended()
}
