package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const takeoverKey = "k3snet.io/takeover"

// request sets the takeover label. An empty value removes it.
func request(n *lab.Node, value string) {
	var v any
	if value != "" {
		v = value
	}
	n.Lab.API.PatchNode(n.Name, map[string]any{"metadata": map[string]any{"labels": map[string]any{takeoverKey: v}}})
}

func answered(n *lab.Node, want string) error {
	got := n.Lab.API.GetNode(n.Name).Annotations[takeoverKey]
	if !strings.HasPrefix(got, want) || want == "" && got != "" {
		return fmt.Errorf("the answer is %q", got)
	}
	return nil
}

func ask(n *lab.Node, value, want string) {
	n.Lab.T.Helper()
	request(n, value)
	n.Lab.Eventually(fmt.Sprintf("%s answers %q", n.Name, want), func() error { return answered(n, want) })
}

// liveTraffic is connections in constant use, and pings.
type liveTraffic struct {
	lab     *lab.Lab
	pingers []*lab.Pinger
	ctx     context.Context
	end     func()
	busy    sync.WaitGroup
}

func newLiveTraffic(l *lab.Lab) *liveTraffic {
	v := &liveTraffic{lab: l}
	v.ctx, v.end = context.WithCancel(context.Background())
	l.T.Cleanup(func() { v.end(); v.busy.Wait() })
	return v
}

func (v *liveTraffic) ping(from *lab.Host, to netip.Addr) {
	from.WaitReach(to)
	v.pingers = append(v.pingers, from.StartPinger(to))
}

func (v *liveTraffic) connect(from *lab.Host, to netip.Addr, port int) {
	v.lab.T.Helper()
	var conn *lab.Conn
	v.lab.Eventually("a connection to "+to.String(), func() (err error) { conn, err = from.Connect(to, port); return err })
	v.busy.Go(func() {
		for last := false; !last; time.Sleep(50 * time.Millisecond) {
			last = v.ctx.Err() != nil
			if err := conn.Echo(4000); err != nil {
				v.lab.T.Errorf("the connection from %s to %s port %d broke: %v", from.Name, to, port, err)
				return
			}
		}
	})
}

// finish fails the test if a connection broke or, unless a gap is allowed, a
// ping was lost.
func (v *liveTraffic) finish(gapAllowed bool) {
	v.lab.T.Helper()
	v.end()
	v.busy.Wait()
	var all lab.PingStats
	for _, p := range v.pingers {
		s := p.Stop()
		all.Sent, all.Lost, all.Outage = all.Sent+s.Sent, all.Lost+s.Lost, max(all.Outage, s.Outage)
	}
	v.lab.T.Logf("%d of %d pings lost, longest gap %v", all.Lost, all.Sent, all.Outage)
	if all.Lost > 0 && !gapAllowed {
		v.lab.T.Errorf("pings were lost")
	}
}

// addServedPod adds a pod with a host port and shaping in both directions.
func addServedPod(n *lab.Node, name string, hostPort int) *lab.Pod {
	n.Lab.T.Helper()
	p := n.NewPod(name)
	p.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": hostPort, "containerPort": lab.Port, "protocol": "tcp"}}
	p.Runtime.CapabilityArgs["bandwidth"] = map[string]int{"ingressRate": 1e8, "ingressBurst": 1e6, "egressRate": 1e8, "egressBurst": 1e6}
	n.Lab.Must(p.Add())
	return p
}

func wantServed(p *lab.Pod, hostPort int) {
	l := p.Lab
	l.T.Helper()
	for _, f := range l.Families() {
		reply, err := l.Outside.TCP(p.Node.IP(f), hostPort)
		l.Must(err)
		if reply.Server != p.Name || reply.Source != l.Outside.IP(f) {
			l.T.Errorf("host port %d: %+v", hostPort, reply)
		}
	}
}

// checkMixedTraffic is CheckTraffic for pods with flannel's MTU, which is 20
// bytes too large for VXLAN over IPv6.
func checkMixedTraffic(l *lab.Lab) {
	l.T.Helper()
	l.WaitMesh()
	for _, f := range l.Families() {
		for i, a := range l.Nodes {
			from := a.Pod()
			l.Must(from.SeenAs(l.Outside.IP(f), a.IP(f)))
			for j, b := range l.Nodes {
				to := b.Pod()
				if a == b {
					continue
				}
				size := min(from.MTU(), to.MTU())
				if f == lab.V6 && size == 1450 {
					size -= 20
				}
				l.Must(from.SeenAs(to.IP(f), from.IP(f)))
				l.Must(a.Ping(to.IP(f)))
				l.Must(from.PingSize(to.IP(f), size))
				if i < j {
					l.Must(from.Bulk(to.IP(f), 1<<20))
				}
			}
		}
	}
}

// wantNone fails the test if a line of the node's state matches.
func wantNone(n *lab.Node, what, pattern string) {
	n.Lab.T.Helper()
	if left := n.Snapshot().Matching(pattern); len(left) > 0 {
		n.Lab.T.Errorf("%s has %s:\n%s", n.Name, what, left)
	}
}

// What each side may not leave. Peer routes are told apart by their protocol.
const (
	flannelsState = `FLANNEL-(FWD|POSTRTG)|flannel-ipv|10-flannel.conflist \d|^route (10\.42\.|fd00:42:)\S+ via \S+ dev \S+( metric 1024)?( onlink)?$`
	flannelsPods  = `CNI-DN-|^link bwp|^file /var/lib/cni/flannel/`
	ourState      = `proto 107|inet k3snet( |$)|K3SNET-(FORWARD|INPUT|POSTROUTING|MARK)|^ipset|^link (k3snet|(flannel|cni0).*k3snet)|k3snet.conflist|node.json|k3snet-saved`
	anyPods       = `^file /var/lib/cni/(flannel/|networks/cbr0/(10\.|fd00))|^link (veth|\S+ ifb)|^file /run/k3snet/pods|CNI-DN-|k3snet-hostports.*(10\.42\.|fd00:42:)`
)

// wantSameIdentity checks what flannel's peers know the node by.
func wantSameIdentity(n *lab.Node, published map[string]string) {
	n.Lab.T.Helper()
	now := n.Lab.API.GetNode(n.Name).Annotations
	for key, value := range published {
		if now[key] != value {
			n.Lab.T.Errorf("annotation %s was %s and is %s", key, value, now[key])
		}
	}
}
