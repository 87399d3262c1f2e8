package tracer

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"k3snet.io/k3snet/daemon/internal/cli/whois"
	"k3snet.io/k3snet/daemon/internal/trace"
)

// Question is what a user has asked to trace.
type Question struct {
	from, to whois.Party
	// Each of these is zero unless it was given.
	protocol trace.Protocol
	port     uint16
	portName string
}

// ParseQuestion reads POD and DESTINATION[:PORT]. A name without a namespace is in the given one.
func ParseQuestion(from, to, namespace string) (q Question, err error) {
	if q.from, err = whois.ParsePod(from, namespace); err != nil {
		return q, err
	}
	host := strings.TrimSpace(to)
	if _, err := netip.ParseAddr(host); err != nil {
		if i := strings.LastIndex(host, ":"); i > strings.LastIndex(host, "]") {
			if err := q.parsePort(strings.ToLower(host[i+1:])); err != nil {
				return q, err
			}
			host = host[:i]
		}
	}
	a, err := netip.ParseAddr(strings.Trim(host, "[]"))
	if err != nil {
		q.to, err = whois.ParseName(host, namespace)
		return q, err
	}
	if q.to.Address = a.Unmap(); !q.to.Address.IsGlobalUnicast() && (a.Is6() || !a.IsLinkLocalUnicast()) || a.Zone() != "" {
		return q, fmt.Errorf("%.80q is not the address of one host that a node can route to", host)
	}
	return q, nil
}

func (q *Question) parsePort(text string) error {
	if text == string(trace.ICMP) {
		q.protocol = trace.ICMP
		return nil
	}
	port, protocol, given := strings.Cut(text, "/")
	if q.protocol = trace.Protocol(protocol); given && q.protocol != trace.TCP && q.protocol != trace.UDP {
		return fmt.Errorf("the protocol %.20q is not tcp or udp", protocol)
	}
	if len(validation.IsValidPortName(port)) == 0 {
		q.portName = port
		return nil
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return fmt.Errorf("the port %.20q is not a number from 1 to 65535, a port's name, or icmp", port)
	}
	q.port = uint16(number)
	return nil
}

// pick returns the first of the ports that fits all that was given.
func (q Question) pick(ports []whois.Port) (_ whois.Port, found bool) {
	for _, wanted := range []trace.Protocol{trace.TCP, trace.UDP} {
		for _, p := range ports {
			fits := (q.port == 0 || q.port == p.Port) && (q.portName == "" || q.portName == p.Name)
			if fits && p.Serves(string(wanted)) && (q.protocol == "" || q.protocol == wanted) {
				return p, true
			}
		}
	}
	return whois.Port{}, false
}
