package hostport

import (
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// Protocols are the protocols that have ports, with their numbers.
var Protocols = map[string]byte{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}

// Entry is one host port in one address family.
type Entry struct {
	// Owner is the name of the pod's veth.
	Owner    string `json:"-"`
	Protocol string `json:"protocol"`
	// Host has the unspecified address if the pod named none.
	Host netip.AddrPort `json:"host"`
	Pod  netip.AddrPort `json:"pod"`
}

func (e Entry) String() string { return fmt.Sprintf("%s %s %s %s", e.Owner, e.Protocol, e.Host, e.Pod) }

func parseEntry(text string) (Entry, bool) {
	fields := strings.Fields(text)
	if len(fields) != 4 {
		return Entry{}, false
	}
	e := Entry{Owner: fields[0], Protocol: fields[1]}
	e.Host, _ = netip.ParseAddrPort(fields[2])
	e.Pod, _ = netip.ParseAddrPort(fields[3])
	return e, e.valid()
}

// valid also means that the entry is safe to print into a rule.
func (e Entry) valid() bool {
	host, pod := e.Host.Addr(), e.Pod.Addr()
	return bridge.IsPodName(e.Owner) && Protocols[e.Protocol] != 0 && host.IsValid() && host.BitLen() == pod.BitLen() &&
		host.Zone() == "" && pod.Zone() == "" && e.Host.Port() != 0 && e.Pod.Port() != 0
}

func (e Entry) family() inet.Family { return inet.FamilyOf(e.Pod.Addr()) }

func (e Entry) anyAddress() bool { return e.Host.Addr().IsUnspecified() }

// Clash returns two entries, one of each list, that want the same packets.
func Clash(these, those []Entry) (this, that Entry, found bool) {
	byPort := map[uint16][]Entry{}
	for _, e := range these {
		byPort[e.Host.Port()] = append(byPort[e.Host.Port()], e)
	}
	for _, b := range those {
		for _, a := range byPort[b.Host.Port()] {
			sameFamily := a.Host.Addr().Is4() == b.Host.Addr().Is4()
			shareAddress := sameFamily && (a.anyAddress() || b.anyAddress() || a.Host == b.Host)
			if a.Protocol == b.Protocol && shareAddress {
				return a, b, true
			}
		}
	}
	return Entry{}, Entry{}, false
}
