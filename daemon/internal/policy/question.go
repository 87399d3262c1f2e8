package policy

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// Question is what explain is asked.
type Question struct {
	from, to end
	port     verdict.Port
	// portName, if set, is looked up on the server.
	portName string
}

// end is an address, or else a pod.
type end struct {
	addr            netip.Addr
	namespace, name string
}

// ParseQuestion reads FROM and TO:PORT.
func ParseQuestion(from, to string) (q Question, err error) {
	from, to = strings.TrimSpace(from), strings.TrimSpace(to)
	i := strings.LastIndex(to, ":")
	if i < 0 || strings.Contains(to[:i], ":") && !strings.HasSuffix(to[:i], "]") {
		return q, fmt.Errorf("%.80q has no port: write shop/db:5432, 10.0.0.53:53/udp, [fd00::1]:http or shop/db:icmp", to)
	}
	if q.from, err = parseEnd(from); err != nil {
		return q, err
	}
	if q.to, err = parseEnd(to[:i]); err != nil {
		return q, err
	}
	if q.from.addr.IsValid() && q.to.addr.IsValid() && q.from.addr.Is4() != q.to.addr.Is4() {
		return q, fmt.Errorf("%s and %s are of different IP families", q.from.addr, q.to.addr)
	}
	q.port, q.portName, err = parsePort(strings.ToLower(to[i+1:]))
	return q, err
}

func parseEnd(text string) (end, error) {
	if a, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return end{addr: a.Unmap().WithZone("")}, nil
	}
	namespace, name, _ := strings.Cut(strings.ToLower(text), "/")
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return end{}, fmt.Errorf("%.80q is neither an address nor a pod as NAMESPACE/NAME", text)
	}
	return end{namespace: namespace, name: name}, nil
}

func parsePort(text string) (port verdict.Port, name string, err error) {
	if protocol, known := verdict.ProtocolNamed(text); known && !verdict.HasPorts(protocol) {
		return verdict.Port{Protocol: protocol}, "", nil
	}
	name, protocol, given := strings.Cut(text, "/")
	if port.Protocol, _ = verdict.ProtocolNamed(protocol); given && !verdict.HasPorts(port.Protocol) {
		return port, "", fmt.Errorf("the protocol %.20q is not tcp, udp or sctp", protocol)
	}
	if len(validation.IsValidPortName(name)) == 0 {
		return port, name, nil
	}
	number, err := strconv.ParseUint(name, 10, 16)
	if err != nil || number == 0 {
		return port, "", fmt.Errorf("the port %.20q is not a number from 1 to 65535, a port's name, or icmp", name)
	}
	if port.Number = uint16(number); !given {
		port.Protocol = spec.TCP
	}
	return port, "", nil
}
