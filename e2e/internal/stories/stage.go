package stories

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// A stage is a lab on which many stories play at once. Each has its own source
// port, by which the rules know it.
type stage struct {
	*lab.Lab
	client *lab.Pod
	// backends are two pods on the other node, and one beside the client.
	backends []*lab.Pod
	sets     map[*lab.Host]*nftables.Conn
	trackers map[*lab.Node]*nft.Conn

	tracking sync.Mutex

	mu      sync.Mutex
	waiting map[uint16]chan accepted
}

type accepted struct {
	*net.TCPConn
	by *lab.Pod
}

const (
	storyPort = 7100
	// strayWindow tells a story's own RSTs from the kernel's.
	strayWindow = 4242
)

var services = map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("10.43.0.9"), lab.V6: netip.MustParseAddr("fd00:43::9")}

// Like kube-proxy, the nodes drop what conntrack calls invalid. Like a
// NetworkPolicy, they judge only a connection's first packet.
const stageRules = `table inet story {
	counter forwarded {}
	set denied { type inet_service; }
	set invalid { type inet_service . inet_service; flags dynamic; }
	chain forward { type filter hook forward priority 0;
		counter name forwarded
		ct state invalid tcp flags & rst == 0 add @invalid { tcp sport . tcp dport }
		ct state invalid tcp window %d add @invalid { tcp sport . tcp dport }
		ct state invalid drop
	}
	chain judge { type filter hook prerouting priority -150; ct state new tcp sport @denied reject with tcp reset; }
	chain services { type nat hook prerouting priority -100; }
}`

const backendRules = `table inet story {
	set dropped { type inet_service; }
	set refused { type inet_service; }
	chain input { type filter hook input priority 0; th sport @dropped drop; meta l4proto { tcp, udp } th sport @refused reject; }
}`

func newStage(l *lab.Lab, fast bool) *stage {
	s := &stage{
		Lab: l, sets: map[*lab.Host]*nftables.Conn{}, trackers: map[*lab.Node]*nft.Conn{}, waiting: map[uint16]chan accepted{},
	}
	n1, n2 := l.Nodes[0], l.Nodes[1]
	for _, n := range l.Nodes {
		s.addRules(n.Host, fmt.Sprintf(stageRules, strayWindow))
		s.trackers[n] = &nft.Conn{}
		n.Must(func() error {
			// The first request opens the socket, in the namespace of its caller.
			s.entry(n, unix.IPPROTO_TCP, netip.AddrPortFrom(n.IP(lab.V4), 1), netip.AddrPortFrom(n.IP(lab.V4), 2))
			return nil
		})
		l.T.Cleanup(s.trackers[n].Close)
		if fast {
			n.EnableFastPath()
		}
	}
	l.StartDaemons()
	s.client, s.backends = n1.Pod(), []*lab.Pod{n2.Pod(), n2.AddPod("second"), n1.AddPod("neighbour")}
	for i, b := range s.backends {
		n1.NFT(`add set inet story backend%[1]d { type inet_service; }
			add rule inet story services ip daddr %[2]s th sport @backend%[1]d dnat ip to %[3]s
			add rule inet story services ip6 daddr %[4]s th sport @backend%[1]d dnat ip6 to %[5]s`,
			i, services[lab.V4], b.IP(lab.V4), services[lab.V6], b.IP(lab.V6))
		s.addRules(b.Host, backendRules)
		// No limit on rates may decide what a story sees.
		for _, name := range []string{"ipv4/tcp_invalid_ratelimit", "ipv4/icmp_ratemask", "ipv6/icmp/ratelimit"} {
			b.SetSysctl("net/"+name, "0")
		}
		s.listen(b)
	}
	l.WaitMesh()
	for _, n := range l.Nodes {
		if fast {
			n.WaitFastPath(2)
		}
	}
	return s
}

func (s *stage) addRules(h *lab.Host, rules string) {
	h.NFT("%s", rules)
	h.Must(func() (err error) { s.sets[h], err = nftables.New(nftables.AsLasting()); return err })
	s.T.Cleanup(func() { _ = s.sets[h].CloseLasting() })
}

func (s *stage) listen(b *lab.Pod) {
	var ln *net.TCPListener
	b.Must(func() (err error) { ln, err = net.ListenTCP("tcp", &net.TCPAddr{Port: storyPort}); return err })
	s.T.Cleanup(func() { _ = ln.Close() })
	go func() {
		for conn, err := ln.AcceptTCP(); err == nil; conn, err = ln.AcceptTCP() {
			s.arrivals(addrPortOf(conn.RemoteAddr()).Port()) <- accepted{conn, b}
		}
	}()
}

func (s *stage) arrivals(port uint16) chan accepted {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting[port] == nil {
		s.waiting[port] = make(chan accepted, 8)
	}
	return s.waiting[port]
}

func addrPortOf(a net.Addr) netip.AddrPort { return netip.MustParseAddrPort(a.String()) }

// list puts a port into one of a host's sets, or takes it out.
func (s *stage) list(h *lab.Host, name string, port uint16, in bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	conn, set := s.sets[h], &nftables.Set{Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "story"}, Name: name}
	change := conn.SetDeleteElements
	if in {
		change = conn.SetAddElements
	}
	err := errors.Join(change(set, []nftables.SetElement{{Key: portBytes(port)}}), conn.Flush())
	if !in && errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// invalid lists the pairs of ports for which a node's conntrack has refused a packet.
func (s *stage) invalid() (pairs []string) {
	for _, n := range s.Nodes {
		for _, pair := range regexp.MustCompile(`\d+ \. \d+`).FindAllString(n.Run("nft", "list", "set", "inet", "story", "invalid"), -1) {
			pairs = append(pairs, n.Name+": "+pair)
		}
	}
	slices.Sort(pairs)
	return pairs
}

// forwarded counts the packets that netfilter has seen.
func (s *stage) forwarded() (total int) {
	for _, n := range s.Nodes {
		_, text, _ := strings.Cut(n.Run("nft", "list", "counter", "inet", "story", "forwarded"), "packets ")
		var packets int
		_, err := fmt.Sscan(text, &packets)
		s.Must(err)
		total += packets
	}
	return total
}

const trackerGet, trackerDelete = 1, 2

// track sends conntrack a request on the connection from one address to another.
func (s *stage) track(n *lab.Node, request uint16, protocol uint8, from, to netip.AddrPort) (answer []byte, err error) {
	const original, addresses, ports = 1, 1, 2
	family, source := nft.Family(unix.AF_INET), uint16(1)
	if from.Addr().Is6() {
		family, source = unix.AF_INET6, 3
	}
	nest := func(kind uint16, inner ...netlink.Attribute) netlink.Attribute {
		data, _ := netlink.MarshalAttributes(inner) // they are short
		return netlink.Attribute{Type: kind | netlink.Nested, Data: data}
	}
	field := func(kind uint16, data []byte) netlink.Attribute { return netlink.Attribute{Type: kind, Data: data} }
	tuple := nest(original,
		nest(addresses, field(source, from.Addr().AsSlice()), field(source+1, to.Addr().AsSlice())),
		nest(ports, field(1, []byte{protocol}), field(2, portBytes(from.Port())), field(3, portBytes(to.Port()))))
	s.tracking.Lock()
	defer s.tracking.Unlock()
	err = s.trackers[n].Do(nft.Request{
		Type: netlink.HeaderType(unix.NFNL_SUBSYS_CTNETLINK<<8 | request), Flags: netlink.Acknowledge, Family: family,
		Attributes: []netlink.Attribute{tuple},
	}, func(m netlink.Message) { answer = slices.Clone(m.Data) })
	return answer, err
}

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

var tcpStates = strings.Fields("- SYN_SENT SYN_RECV ESTABLISHED FIN_WAIT CLOSE_WAIT LAST_ACK TIME_WAIT CLOSE SYN_SENT2")

// entry describes a connection's state, the timeout that it was last given, and
// whether conntrack still checks its windows.
func (s *stage) entry(n *lab.Node, protocol uint8, from, to netip.AddrPort) string {
	const protocolInfo, timeout, infoTCP, state, flags, liberal = 4, 7, 1, 1, 4, 8
	answer, err := s.track(n, trackerGet, protocol, from, to)
	if err != nil {
		return n.Name + ": " + err.Error()
	}
	fields := func(data []byte, header int) map[uint16][]byte { return maps.Collect(kernel.Attributes(data, header)) }
	all, text := fields(answer, 4), n.Name+": "
	if tcp := fields(fields(all[protocolInfo], 0)[infoTCP], 0); len(tcp) > 0 {
		text += tcpStates[tcp[state][0]] + map[byte]string{liberal: " liberal"}[tcp[flags][0]&liberal] + " "
	}
	given := []uint32{10, 30, 60, 120, 300, 432000}
	i, _ := slices.BinarySearch(given, binary.BigEndian.Uint32(all[timeout]))
	return fmt.Sprintf("%sfor %d s", text, given[i])
}
