package nft

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// relay stands in for the socket from which a Conn reads its listings.
type relay struct {
	*os.File
	netlink.Socket
	send func(request netlink.Message)
}

func (r relay) Send(m netlink.Message) error { r.send(m); return nil }
func (r relay) Close() error                 { return r.File.Close() }

func closing(kind netlink.HeaderType, errno unix.Errno) netlink.Message {
	return netlink.Message{Header: netlink.Header{Type: kind}, Data: Word(-uint32(errno))}
}

// faulty returns a Conn that talks to the kernel, and lets fault change the answers.
// It counts transactions, and refuses them.
func faulty(t *testing.T, fault func(request netlink.Message, answers []netlink.Message) []netlink.Message) (*Conn, *int) {
	genuine, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	must(t, err)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	c, writes := &Conn{}, new(int)
	must(t, c.open(nftables.WithTestDial(func([]netlink.Message) ([]netlink.Message, error) {
		*writes++
		return nltest.Error(int(unix.EPERM), []netlink.Message{{}})
	})))
	socket := relay{File: os.NewFile(uintptr(pair[0]), "relay"), send: func(request netlink.Message) {
		request.Header.PID = 0
		answers, err := genuine.Execute(request)
		if errno, refused := errors.AsType[unix.Errno](err); refused {
			answers = append(answers, closing(netlink.Error, errno))
		} else if request.Header.Flags&netlink.Dump != 0 {
			answers = append(answers, closing(netlink.Done, 0))
		}
		for _, m := range fault(request, answers) {
			m.Header.Length = uint32(unix.NLMSG_HDRLEN + len(m.Data))
			datagram, err := m.MarshalBinary()
			must(t, err)
			_, err = unix.Write(pair[1], datagram)
			must(t, err)
		}
	}}
	t.Cleanup(func() { must(t, errors.Join(genuine.Close(), socket.Close(), unix.Close(pair[1]))) })
	c.socket = netlink.NewConn(socket, 1)
	return c, writes
}

func TestNothingIsWrittenAfterAFailedRead(t *testing.T) {
	settle(t, isolated(t), guarded())
	for _, kind := range []netlink.HeaderType{
		unix.NFT_MSG_GETTABLE, unix.NFT_MSG_GETCHAIN, unix.NFT_MSG_GETRULE,
		unix.NFT_MSG_GETSET, unix.NFT_MSG_GETSETELEM,
	} {
		c, writes := faulty(t, func(request netlink.Message, answers []netlink.Message) []netlink.Message {
			if request.Header.Type&0xff == kind {
				return []netlink.Message{closing(netlink.Error, unix.ENOBUFS)}
			}
			return answers
		})
		if changes, err := c.Ensure(guarded()); !errors.Is(err, unix.ENOBUFS) || changes.Any() || *writes > 0 {
			t.Errorf("request %d failed: got %+v, %v and %d writes", kind, changes, err, *writes)
		}
		// The next call has a new socket.
		if changes := settle(t, c, guarded()); changes.Any() {
			t.Errorf("after request %d failed: %+v", kind, changes)
		}
		c.Close()
	}
}

func TestInterruptedListingIsNotUsed(t *testing.T) {
	settle(t, isolated(t), guarded())
	for at, flagged := range []string{"a rule", "the closing message"} {
		for interruptions, want := range map[int]error{3: nil, 1000: kernel.ErrInterrupted} {
			c, writes := faulty(t, func(request netlink.Message, answers []netlink.Message) []netlink.Message {
				if request.Header.Type&0xff == unix.NFT_MSG_GETRULE && interruptions > 0 {
					interruptions--
					answers = []netlink.Message{answers[0], closing(netlink.Done, 0)}
					answers[at].Header.Flags |= netlink.DumpInterrupted
				}
				return answers
			})
			if _, err := c.Ensure(guarded()); !errors.Is(err, want) || *writes > 0 {
				t.Errorf("flag on %s: got %v and %d writes, want %v and none", flagged, err, *writes, want)
			}
		}
	}
}

func TestKernelWithoutNFTables(t *testing.T) {
	isolated(t)
	without := func() (*Conn, *int) {
		return faulty(t, func(netlink.Message, []netlink.Message) []netlink.Message {
			return []netlink.Message{closing(netlink.Error, unix.EINVAL)}
		})
	}
	c, _ := without()
	if items, err := c.Owned(testID); len(items) > 0 || err != nil {
		t.Errorf("Owned gave %v, %v", items, err)
	}
	c, writes := without()
	if _, err := c.Ensure(guarded()); !errors.Is(err, unix.EINVAL) || *writes > 0 {
		t.Errorf("Ensure gave %v after %d writes", err, *writes)
	}
}

func TestRefusedTransactionChangesNothing(t *testing.T) {
	c := isolated(t)
	settle(t, c, guarded())
	before := sh(t, "nft list ruleset")
	table := guarded()
	table.Sets[0].Elements = nil
	table.Chains[0].Rules = []Rule{NewRule("", Then(Jump("missing")))}
	if changes, err := c.Ensure(table); !errors.Is(err, unix.ENOENT) || changes.Any() || sh(t, "nft list ruleset") != before {
		t.Errorf("got %+v, %v and %s", changes, err, sh(t, "nft list ruleset"))
	}
	if changes := settle(t, c, guarded()); changes.Any() {
		t.Errorf("the next Ensure wrote %+v", changes)
	}
}

func TestCommentTakesAnyData(t *testing.T) {
	for data, want := range map[string]string{"": "", "\x00": "", "\x00\x09cut": "", "\x00\x03hi\x00": "hi", "\x07\x01x\x00\x02hi": "hi"} {
		if got := Comment([]byte(data)); got != want {
			t.Errorf("%q gave %q, want %q", data, got, want)
		}
	}
}

// A large transaction on a slow machine outlasts any deadline.
func TestSlowTransactionHasTheKernelsVerdict(t *testing.T) {
	c, usual := isolated(t), patience
	patience = -time.Second
	t.Cleanup(func() { patience = usual })
	settle(t, c, guarded())
	table := guarded()
	table.Chains[0].Rules = []Rule{NewRule("", Then(Jump("missing")))}
	if _, err := c.Ensure(table); !errors.Is(err, unix.ENOENT) {
		t.Errorf("a jump to nowhere gave %v", err)
	}
}
