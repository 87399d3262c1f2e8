package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// traceDaemon returns a function that ends the trace, and gives the calls.
func traceDaemon(n *lab.Node, calls string) (stop func() string) {
	trace := n.Start(lab.Cmd{Args: []string{"strace", "-f", "-X", "raw", "-e", "trace=" + calls, "-p", fmt.Sprint(n.Daemon.Pid)}})
	n.Lab.Eventually("strace has attached", func() error {
		if !strings.Contains(trace.Log(), "attached") {
			return errors.New(trace.Log())
		}
		return nil
	})
	return func() string {
		_ = trace.Stop()
		return trace.Log()
	}
}

func TestOthersRoutesAreNotRead(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n1.AddRoutes(5000)
	l.StartDaemons()
	n1.WaitRoute(n2, "k3snet.1")

	// The daemon reads its notifications in order, so the repair comes after the changes.
	// An audit left over from its start may fall into one try.
	l.Eventually("neither their changes nor a repair of ours has them read", func() error {
		stop := traceDaemon(n1, "recvfrom")
		n1.Sh("ip route del 32.0.0.0/24; ip route add 32.0.0.0/24 dev eth0; ip route add 33.0.0.0/8 dev eth0 table 7; ip route flush table 7")
		n1.Sh("ip route del %s", n2.PodCIDR(lab.V4))
		n1.WaitRoute(n2, "k3snet.1")
		if calls := stop(); strings.Contains(calls, "rtm_protocol=0xba") {
			return errors.New("the kernel sent the daemon foreign routes")
		} else if strings.Contains(calls, "rtm_protocol=0x2,") {
			return errors.New("the daemon looked its ways up again")
		} else if !strings.Contains(calls, "nlmsg_type=0x3,") {
			return fmt.Errorf("no listing is in the trace:\n%s", calls)
		}
		return nil
	})

	n1.Sh("ip route add 10.42.2.0/25 via 192.168.77.1")
	l.Eventually("one that is in the way is named", func() error { return failsWith(healthz(n1), "10.42.2.0/25 via 192.168.77.1") })
}

func TestHostPortReadsNoneOfOthersTables(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true, Args: []string{"--firewall-mode=iptables"}})
	n := l.Nodes[0]
	n.StartDaemon()
	n.StopDaemon()
	withPort := func(port int) *lab.Pod {
		p := n.NewPod(fmt.Sprint("pod", port))
		p.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": port, "containerPort": lab.Port, "protocol": "udp"}}
		return p
	}
	l.Must(withPort(8000).Add())
	pod := withPort(8001)
	reads := func() int {
		n.WriteFile("/run/trace", "")
		n.WithPluginUnder("strace -f -A -o /run/trace -e trace=recvfrom,recvmsg -e verbose=none", func() {
			l.Must(pod.Add())
			_, err := l.Outside.UDP(n.IP(lab.V4), 8001)
			l.Must(err)
			l.Must(pod.Del())
		})
		trace := n.ReadFile("/run/trace")
		return strings.Count(trace, " recvfrom(") + strings.Count(trace, " recvmsg(")
	}
	alone := reads()
	n.AddServices(1000)
	n.AddFlows(10_000)
	if beside := reads(); alone == 0 || beside > alone+10 {
		t.Errorf("ADD and DEL read %d times from the kernel, and %d times beside the tables", alone, beside)
	}
}
