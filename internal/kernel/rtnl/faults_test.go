package rtnl

import (
	"errors"
	"iter"
	"os"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// scripted stands in for the kernel in a dump. It answers each request with the
// next list of datagrams, and repeats the last.
type scripted struct {
	*os.File
	kernel   int
	answers  [][][]byte
	requests int
}

func script(t *testing.T, answers ...[][]byte) (*Conn, *scripted) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	s := &scripted{File: os.NewFile(uintptr(pair[0]), "script"), kernel: pair[1], answers: answers}
	t.Cleanup(func() { must(t, errors.Join(s.Close(), unix.Close(s.kernel))) })
	return &Conn{socket: netlink.NewConn(s, 1)}, s
}

func (s *scripted) Send(netlink.Message) error {
	answer := s.answers[min(s.requests, len(s.answers)-1)]
	s.requests++
	for _, datagram := range answer {
		if _, err := unix.Write(s.kernel, datagram); err != nil {
			return err
		}
	}
	return nil
}

func (s *scripted) SendMessages([]netlink.Message) error           { return errors.ErrUnsupported }
func (s *scripted) Receive() ([]netlink.Message, error)            { return nil, errors.ErrUnsupported }
func (s *scripted) ReceiveIter() iter.Seq2[netlink.Message, error] { return nil }

func message(kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) []byte {
	header := netlink.Header{Length: uint32(unix.NLMSG_HDRLEN + len(body)), Type: kind, Flags: netlink.Multi | flags}
	b, _ := netlink.Message{Header: header, Data: body}.MarshalBinary()
	return b
}

func linkMessage(index int, flags netlink.HeaderFlags) []byte {
	return message(unix.RTM_NEWLINK, flags, linkHeader(index, 0, 0))
}

func done(flags netlink.HeaderFlags, errno unix.Errno) []byte {
	return message(netlink.Done, flags, native.AppendUint32(nil, -uint32(errno)))
}

func indexes(links []Link) (list []int) {
	for _, l := range links {
		list = append(list, l.Index)
	}
	return list
}

func TestFaultyDumps(t *testing.T) {
	const changed = netlink.DumpInterrupted
	whole := [][]byte{slices.Concat(linkMessage(1, 0), linkMessage(2, 0)), done(0, 0)}
	for name, c := range map[string]struct {
		first [][]byte
		want  error
	}{
		"interrupted":            {[][]byte{linkMessage(7, 0), linkMessage(8, changed), done(0, 0)}, nil},
		"interrupted at the end": {[][]byte{linkMessage(7, 0), done(changed, 0)}, nil},
		"interrupted and empty":  {[][]byte{done(changed, 0)}, nil},
		"failed at the end":      {[][]byte{linkMessage(7, 0), done(0, unix.EMSGSIZE)}, unix.EMSGSIZE},
		"without an end":         {[][]byte{linkMessage(7, 0)}, unix.EAGAIN},
		"truncated message":      {[][]byte{linkMessage(7, 0)[:24], linkMessage(8, 0), done(0, 0)}, kernel.ErrMalformed},
		"oversized datagram":     {[][]byte{slices.Repeat(linkMessage(7, 0), 2000), done(0, 0)}, kernel.ErrMalformed},
	} {
		conn, _ := script(t, c.first, whole)
		links, err := conn.AllLinks()
		if !errors.Is(err, c.want) || err != nil && len(links) > 0 {
			t.Errorf("%s: got %v, %v; want %v", name, indexes(links), err, c.want)
		}
		if err != nil {
			// Nothing of the failed dump may turn up in the next.
			links, err = conn.AllLinks()
		}
		if err != nil || !slices.Equal(indexes(links), []int{1, 2}) {
			t.Errorf("%s: in the end got %v, %v", name, indexes(links), err)
		}
	}
}

func TestDumpThatIsAlwaysInterruptedSaysSo(t *testing.T) {
	end := done(netlink.DumpInterrupted, 0)
	c, s := script(t, [][]byte{linkMessage(1, 0), end}, [][]byte{linkMessage(2, 0), end})
	links, err := c.AllLinks()
	if !errors.Is(err, kernel.ErrInterrupted) || !slices.Equal(indexes(links), []int{2, 1}) || s.requests != kernel.DumpTries {
		t.Errorf("got %v, %v after %d tries", indexes(links), err, s.requests)
	}
}

func TestFewAddressesCannotHaveAGap(t *testing.T) {
	one := message(unix.RTM_NEWADDR, 0, Address{Prefix: prefix("10.42.1.1/24"), Link: 3}.encode())
	for count, want := range map[int]error{2: nil, 40: kernel.ErrInterrupted} {
		c, _ := script(t, [][]byte{slices.Repeat(one, count), done(netlink.DumpInterrupted, 0)})
		if found, err := c.Addresses(3); !errors.Is(err, want) || err == nil && len(found) != count {
			t.Errorf("%d addresses: got %d, %v", count, len(found), err)
		}
	}
}

// The parsers must survive any bytes, such as messages that are cut short.
func FuzzMessages(f *testing.F) {
	_, route := Route{Dst: prefix("10.0.0.0/8"), Gateway: addr("fd00::1"), MTU: 1400}.encode(nil, false)
	for _, whole := range [][]byte{
		linkRequest(1, []Setting{Name("cni0"), FilteredBridge(), Hairpin(true), NoLinkLocal()}),
		Address{Prefix: prefix("10.0.0.1/32"), Peer: prefix("10.1.0.0/16")}.encode(),
		slices.Concat(route, attribute(unix.RTA_MULTIPATH, []byte{99, 0, 0, 0, 1, 0, 0, 0}), attribute(unix.RTA_VIA, []byte{1})),
	} {
		for size := 0; size <= len(whole); size += 3 {
			f.Add(whole[:size])
		}
		f.Add(whole)
	}
	f.Fuzz(func(_ *testing.T, body []byte) {
		ParseLink(body)
		ParseNeighbour(body)
		ParseNetconf(body)
		ParseAnyRoute(body)
		ParseAddress(body)
	})
}
