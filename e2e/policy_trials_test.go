package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/oracle"
)

// A trial is a knock, and what the oracle says of it at each end.
type trial struct {
	lab.Knock
	egress, ingress oracle.Verdict
}

func (t trial) allowed() bool { return t.egress.Allowed && t.ingress.Allowed }

func (s *policyScene) trial(k lab.Knock, leaving, arriving oracle.Packet) trial {
	return trial{k, s.world.Egress(leaving), s.world.Ingress(arriving)}
}

// sourceFor returns the address from which a host sends to another.
func (s *policyScene) sourceFor(from *lab.Host, to netip.Addr) netip.Addr {
	conn, err := from.Dial("udp", netip.AddrPortFrom(to, 1).String())
	s.Must(err)
	defer conn.Close()
	return netip.MustParseAddrPort(conn.LocalAddr().String()).Addr()
}

// trials lead from each pod and node to each other and outside, and to the pods also through Services and host ports.
func (s *policyScene) trials() (all []trial) {
	direct := func(from *lab.Host, source, to netip.Addr) {
		add := func(protocol corev1.Protocol, port int32) {
			p := oracle.Packet{From: source, To: to, Protocol: protocol, Port: port}
			all = append(all, s.trial(lab.Knock{From: from, To: netip.AddrPortFrom(to, uint16(port)), Protocol: protocol}, p, p))
		}
		add(oracle.ICMP, 0)
		for _, port := range oracle.PortNumbers {
			add(corev1.ProtocolTCP, port)
			add(corev1.ProtocolUDP, port)
		}
	}
	for _, f := range s.Families() {
		for _, p := range s.pods {
			for _, h := range []*lab.Host{s.n1.Host, s.n2.Host, s.Outside} {
				direct(p.Host, p.IP(f), h.IP(f))
			}
			for _, n := range []*lab.Node{s.n1, s.n2} {
				direct(n.Host, s.sourceFor(n.Host, p.IP(f)), p.IP(f))
			}
			for _, from := range s.pods {
				if from != p {
					direct(from.Host, from.IP(f), p.IP(f))
				}
			}
			all = slices.Concat(all, s.translated(p, f, corev1.ProtocolTCP), s.translated(p, f, corev1.ProtocolUDP))
		}
	}
	return all
}

// translated returns the trials that DNAT leads to a pod's port 80.
func (s *policyScene) translated(p *lab.APIPod, f lab.Family, protocol corev1.Protocol) (all []trial) {
	packet := func(from *lab.Host) oracle.Packet {
		return oracle.Packet{From: from.IP(f), To: p.IP(f), Protocol: protocol, Port: 80}
	}
	service := netip.AddrPortFrom(serviceFor(p.IP(f)), 80)
	hostPort := netip.AddrPortFrom(p.Node.IP(f), uint16(s.hostPorts[p]))
	add := func(from *lab.Host, to netip.AddrPort, leaving, arriving oracle.Packet) {
		if to.Port() != 0 {
			all = append(all, s.trial(lab.Knock{From: from, To: to, Protocol: protocol}, leaving, arriving))
		}
	}
	add(s.Outside, hostPort, packet(s.Outside), packet(s.Outside))
	for _, from := range s.pods {
		leaving, arriving := packet(from.Host), packet(from.Host)
		add(from.Host, service, leaving, arriving)
		// Another node knows nothing of the host port, and masquerades.
		if from.Node != p.Node {
			leaving.To, leaving.Port, arriving = hostPort.Addr(), int32(hostPort.Port()), packet(from.Node.Host)
		}
		add(from.Host, hostPort, leaving, arriving)
	}
	return all
}

// try returns the trials that did not go as the oracle says. A denial is silence.
func (s *policyScene) try(trials []trial, limit time.Duration) (wrong map[trial]lab.Answer) {
	s.T.Helper()
	knocks := make([]lab.Knock, len(trials))
	for i, t := range trials {
		knocks[i] = t.Knock
	}
	wrong = map[trial]lab.Answer{}
	for i, answer := range s.KnockAll(knocks, limit, func(i int) bool { return trials[i].allowed() }) {
		if t := trials[i]; t.allowed() && answer != lab.Opened || !t.allowed() && answer != lab.Silence {
			wrong[t] = answer
		}
	}
	return wrong
}

// report tells all that is needed to work the verdicts out by hand.
func (s *policyScene) report(wrong map[trial]lab.Answer) error {
	if len(wrong) == 0 {
		return nil
	}
	var lines []string
	for t, answer := range wrong {
		lines = append(lines, fmt.Sprintf("%v: %s; egress %v, ingress %v", t.Knock, answer, t.egress, t.ingress))
	}
	slices.Sort(lines)
	lines = slices.Concat([]string{fmt.Sprint(len(wrong), " knocks went wrong")}, lines[:min(len(lines), 20)])
	tell := func(o metav1.ObjectMeta, facts ...any) {
		text, _ := json.Marshal(facts)
		lines = append(lines, fmt.Sprintf("%s/%s %v %s", o.Namespace, o.Name, o.Labels, text))
	}
	for _, o := range s.world.Namespaces {
		tell(o.ObjectMeta)
	}
	for _, o := range s.world.Nodes {
		tell(o.ObjectMeta)
	}
	for _, o := range s.world.Pods {
		ports := keys{}
		for _, c := range slices.Concat(o.Spec.Containers, o.Spec.InitContainers) {
			ports[c.Name] = c.Ports
		}
		tell(o.ObjectMeta, o.Status.Phase, o.Status.PodIPs, ports)
	}
	for _, o := range s.world.Policies {
		tell(o.ObjectMeta, o.Spec)
	}
	for _, o := range s.world.ClusterPolicies {
		tell(o.ObjectMeta, o.Spec)
	}
	return errors.New(strings.Join(lines, "\n"))
}

// agree waits until all packets go as the oracle says. Meanwhile none may be answered for which closed holds.
func (s *policyScene) agree(closed ...func(trial) bool) []trial {
	s.T.Helper()
	trials, limit := s.trials(), 50*time.Millisecond
	s.Eventually("packets go as the oracle says", func() error {
		limit = min(2*limit, lab.Timeout)
		wrong := s.try(trials, limit)
		for t, answer := range wrong {
			if slices.ContainsFunc(closed, func(holds func(trial) bool) bool { return holds(t) }) {
				s.T.Fatalf("open in passing: %v", s.report(map[trial]lab.Answer{t: answer}))
			}
		}
		return s.report(wrong)
	})
	return trials
}

// holds wants these trials to go right at the first try.
func (s *policyScene) holds(when string, trials []trial) {
	s.T.Helper()
	if err := s.report(s.try(trials, 3*lab.Timeout)); err != nil {
		s.T.Fatalf("%s: %v", when, err)
	}
}
