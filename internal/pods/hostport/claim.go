package hostport

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/state"
)

const (
	claimDir    = state.Dir + "/hostports"
	appliedFile = state.Dir + "/hostports.json"
	lockFile    = state.Dir + "/hostports.lock"
	version     = 1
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
	return link.IsPodName(e.Owner) && Protocols[e.Protocol] != 0 && host.IsValid() && host.BitLen() == pod.BitLen() &&
		host.Zone() == "" && pod.Zone() == "" && e.Host.Port() != 0 && e.Pod.Port() != 0
}

func (e Entry) anyAddress() bool { return e.Host.Addr().IsUnspecified() }

// Clash returns two entries, one of each list, that want the same packets.
func Clash(these, those []Entry) (this, that Entry, found bool) {
	byPort := map[uint16][]Entry{}
	for _, e := range these {
		byPort[e.Host.Port()] = append(byPort[e.Host.Port()], e)
	}
	for _, b := range those {
		for _, a := range byPort[b.Host.Port()] {
			if a.Protocol == b.Protocol && a.Host.Addr().Is4() == b.Host.Addr().Is4() && (a.anyAddress() || b.anyAddress() || a.Host == b.Host) {
				return a, b, true
			}
		}
	}
	return Entry{}, Entry{}, false
}

// A claim is the file with one pod's host ports. Its name gives the lowest and
// highest of them, so that an ADD reads only the claims that could clash.
type claim struct {
	owner     string
	low, high uint16
}

type claimFile struct {
	Version int     `json:"version"`
	Entries []Entry `json:"entries"`
}

func claimOf(entries []Entry) claim {
	c := claim{owner: entries[0].Owner, low: 65535}
	for _, e := range entries {
		c.low, c.high = min(c.low, e.Host.Port()), max(c.high, e.Host.Port())
	}
	return c
}

func (c claim) path() string {
	return fmt.Sprintf("%s/%s.%d.%d.json", claimDir, c.owner, c.low, c.high)
}

func listClaims() ([]claim, error) {
	names, err := state.Names(claimDir)
	claims := make([]claim, 0, len(names))
	for _, name := range names {
		owner, rest, _ := strings.Cut(name, ".")
		lowText, rest, _ := strings.Cut(rest, ".")
		low, lowErr := strconv.ParseUint(lowText, 10, 16)
		high, highErr := strconv.ParseUint(strings.TrimSuffix(rest, ".json"), 10, 16)
		if link.IsPodName(owner) && lowErr == nil && highErr == nil {
			claims = append(claims, claim{owner, uint16(low), uint16(high)})
		}
	}
	return claims, err
}

// read returns nil if the claim is damaged.
func (c claim) read() []Entry {
	var file claimFile
	if data, err := state.Read(c.path()); err != nil || json.Unmarshal(data, &file) != nil || file.Version != version {
		return nil
	}
	for i := range file.Entries {
		if file.Entries[i].Owner = c.owner; !file.Entries[i].valid() {
			return nil
		}
	}
	return file.Entries
}

func writeClaim(entries []Entry) error {
	return writeJSON(claimOf(entries).path(), claimFile{version, entries})
}

func writeJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return state.Write(path, data)
}

// Recorded returns every pod's recorded host ports, by the name of its veth.
func Recorded() (map[string][]Entry, error) {
	claims, err := listClaims()
	recorded := map[string][]Entry{}
	for _, c := range claims {
		recorded[c.owner] = c.read()
	}
	return recorded, err
}

// Settings are the node's part of the rules.
type Settings struct {
	IPTables bool `json:"iptables"`
	// CIDRs hold the local addresses where a port with no address answers.
	CIDRs    []netip.Prefix `json:"cidrs"`
	Loopback bool           `json:"loopback"`
	Primary  []netip.Addr   `json:"primary"`
}

// applied is written before the kernel is, and deleted once the kernel is clean.
type applied struct {
	Version int `json:"version"`
	Settings
	// Bridges are where the pods are. They need the guard for 127.0.0.0/8.
	Bridges []string `json:"bridges"`
	// Backends may hold rules. The first is the one in use.
	Backends []string `json:"backends"`
}

func readApplied() (a applied, ok bool) {
	data, err := state.Read(appliedFile)
	if err != nil || json.Unmarshal(data, &a) != nil || a.Version != version || len(a.Backends) == 0 {
		return applied{}, false
	}
	return a, true
}

func (s Settings) equal(o Settings) bool {
	return s.IPTables == o.IPTables && s.Loopback == o.Loopback && slices.Equal(s.CIDRs, o.CIDRs) && slices.Equal(s.Primary, o.Primary)
}

func (a applied) equal(o applied) bool {
	return a.Settings.equal(o.Settings) && slices.Equal(a.Bridges, o.Bridges) && slices.Equal(a.Backends, o.Backends)
}

// The counters, which see the first packet of each connection.
const (
	countLoopback = "loopback"
	countOther    = "non-primary"
)

var (
	loopback4 = netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)
	loopback6 = netip.PrefixFrom(netip.IPv6Loopback(), 128)
	// families holds each family's loopback range, which also stands for it.
	families = []netip.Prefix{loopback4, loopback6}
)

// A scope is a range of local addresses where ports with no address answer.
type scope struct {
	prefix  netip.Prefix
	counter string
}

// scopes returns one family's scopes, in the order to try them.
func (s Settings) scopes(family netip.Prefix) []scope {
	var scopes []scope
	if s.answersOn(family) {
		scopes = append(scopes, scope{family, countLoopback})
	}
	for _, a := range s.Primary {
		if slices.ContainsFunc(s.CIDRs, func(p netip.Prefix) bool { return p.Contains(a) }) {
			scopes = append(scopes, scope{prefix: netip.PrefixFrom(a, a.BitLen())})
		}
	}
	for _, p := range s.CIDRs {
		scopes = append(scopes, scope{p.Masked(), countOther})
	}
	return slices.DeleteFunc(scopes, func(s scope) bool { return s.prefix.Addr().Is4() != family.Addr().Is4() })
}

// answersOn reports whether host ports answer on a loopback range. The kernel
// cannot route ::1 to a pod.
func (s Settings) answersOn(loopback netip.Prefix) bool { return s.Loopback && loopback == loopback4 }
