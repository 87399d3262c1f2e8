package lab

import (
	"crypto/ecdh"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Pod returns a pod on the node that is made at the first call and then kept.
func (n *Node) Pod() *Pod {
	n.Lab.T.Helper()
	return n.probe(0)
}

func (n *Node) probe(i int) *Pod {
	n.Lab.T.Helper()
	for len(n.probes) <= i {
		n.probes = append(n.probes, n.AddPod(fmt.Sprintf("%s-%c", n.Name, 'a'+len(n.probes))))
	}
	return n.probes[i]
}

// WaitMesh waits until each node's Pod reaches every other's, in every family.
// With no nodes given it takes them all.
func (l *Lab) WaitMesh(nodes ...*Node) {
	l.T.Helper()
	if nodes == nil {
		nodes = l.Nodes
	}
	for _, f := range l.Families() {
		for _, a := range nodes {
			for _, b := range nodes {
				if a != b {
					a.Pod().WaitReach(b.Pod().IP(f))
				}
			}
		}
	}
}

// CheckTraffic is WaitMesh and then the whole matrix, in every family, each
// step at the first try: pod to pod on one node and across nodes with the
// source kept, node to pod, full-sized packets, a bulk transfer, and egress
// with the node's address (for IPv6, where the node's Args ask for ipv6-masq).
func (l *Lab) CheckTraffic(nodes ...*Node) {
	l.T.Helper()
	if nodes == nil {
		nodes = l.Nodes
	}
	l.WaitMesh(nodes...)
	for _, f := range l.Families() {
		for i, a := range nodes {
			from := a.Pod()
			for j, b := range nodes {
				to := b.Pod()
				if a == b {
					to = a.probe(1)
				}
				dst := to.IP(f)
				l.Must(from.SeenAs(dst, from.IP(f)))
				_, err := a.TCP(dst, Port)
				l.Must(err)
				l.Must(from.PingSize(dst, min(from.MTU(), to.MTU())))
				// The data comes back, so one transfer covers both directions.
				if i <= j {
					l.Must(from.Bulk(dst, 1<<20))
				}
			}
			masqueraded := f == V4 || slices.ContainsFunc(a.Args, func(s string) bool { return strings.Contains(s, "ipv6-masq") })
			// The last address is the node's own or that of a NAT in front of it.
			edge := a.Host
			if router := a.nics[0].network.Router; router != l.Router {
				edge = router
			}
			if masqueraded && a.IP(f).IsValid() {
				l.Must(from.SeenAs(l.Outside.IP(f), edge.IP(f)))
			}
		}
	}
}

// RemovePods removes all of the node's pods. Pod then makes a new one.
func (n *Node) RemovePods() {
	n.Lab.T.Helper()
	for _, p := range n.Pods() {
		p.Remove()
	}
	n.probes = nil
}

// RoutePodsOnRouter does what a cloud's route table does for the backend external.
func (l *Lab) RoutePodsOnRouter() {
	l.T.Helper()
	for _, n := range l.Nodes {
		for _, p := range n.PodCIDRs {
			l.Router.Sh("ip route replace %s via %s", p, n.IP(FamilyOf(p.Addr())))
		}
	}
}

// WaitRoute waits until the node sends to peer's pods, in every family, by a
// link whose name matches a regular expression.
func (n *Node) WaitRoute(peer *Node, link string) time.Duration {
	n.Lab.T.Helper()
	return n.Lab.Eventually(n.Name+" reaches "+peer.Name+" by "+link, func() error { return n.RoutesBy(peer, link) })
}

// RoutesBy is one try of WaitRoute.
func (n *Node) RoutesBy(peer *Node, link string) error {
	for _, p := range peer.PodCIDRs {
		name, err := n.RouteDevice(p.Addr().Next().Next())
		if err != nil {
			return err
		}
		if !regexp.MustCompile("^(" + link + ")$").MatchString(name) {
			return fmt.Errorf("%s routes %s by %s", n.Name, p, name)
		}
	}
	return nil
}

// GiveWireGuardKey writes a key that depends only on the node's name, puts the
// public key in its Entry, and returns the private one.
func (n *Node) GiveWireGuardKey() string {
	n.Lab.T.Helper()
	seed := sha256.Sum256([]byte(n.Name))
	key, err := ecdh.X25519().NewPrivateKey(seed[:])
	n.Lab.Must(err)
	private := base64.StdEncoding.EncodeToString(seed[:])
	n.Lab.Must(writeFile(n.Path("/var/lib/k3snet/wireguard.key"), []byte(private+"\n"), 0o600))
	n.Entry["wireguardKey"] = base64.StdEncoding.EncodeToString(key.PublicKey().Bytes())
	return private
}

// WaitStatus waits until the daemon's status holds every text.
func (n *Node) WaitStatus(texts ...string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(fmt.Sprintf("%s's status says %q", n.Name, texts), func() error {
		status, err := n.Status()
		if err == nil && slices.ContainsFunc(texts, func(s string) bool { return !strings.Contains(status, s) }) {
			return errors.New(status)
		}
		return err
	})
}
