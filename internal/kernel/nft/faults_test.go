package nft

import (
	"errors"
	"testing"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

func refuse(errno unix.Errno) ([]netlink.Message, error) {
	return nltest.Error(int(errno), []netlink.Message{{}})
}

// faulty returns a Conn that talks to the kernel, and lets fault change the answers.
// It counts transactions, and refuses them.
func faulty(t *testing.T, fault func(request netlink.Message, answers []netlink.Message) ([]netlink.Message, error)) (*Conn, *int) {
	genuine, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	must(t, err)
	t.Cleanup(func() { _ = genuine.Close() })
	c, writes := &Conn{}, new(int)
	must(t, c.open(nftables.WithTestDial(func(requests []netlink.Message) ([]netlink.Message, error) {
		if len(requests) == 0 {
			return nil, nil
		}
		if len(requests) > 1 {
			*writes++
			return refuse(unix.EPERM)
		}
		request := requests[0]
		request.Header.PID = 0
		answers, err := genuine.Execute(request)
		if errors.Is(err, unix.ENOENT) {
			return refuse(unix.ENOENT)
		}
		must(t, err)
		for i := range answers {
			answers[i].Header.Flags &^= netlink.Multi
		}
		return fault(request, answers)
	})))
	return c, writes
}

func TestNothingIsWrittenAfterAFailedRead(t *testing.T) {
	settle(t, isolated(t), guarded())
	for _, kind := range []netlink.HeaderType{
		unix.NFT_MSG_GETTABLE, unix.NFT_MSG_GETCHAIN, unix.NFT_MSG_GETRULE,
		unix.NFT_MSG_GETSET, unix.NFT_MSG_GETSETELEM,
	} {
		c, writes := faulty(t, func(request netlink.Message, answers []netlink.Message) ([]netlink.Message, error) {
			if request.Header.Type&0xff == kind {
				return refuse(unix.ENOBUFS)
			}
			return answers, nil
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
	for interruptions, want := range map[int]error{3: nil, 1000: kernel.ErrInterrupted} {
		c, writes := faulty(t, func(request netlink.Message, answers []netlink.Message) ([]netlink.Message, error) {
			if request.Header.Type&0xff == unix.NFT_MSG_GETRULE && interruptions > 0 {
				interruptions--
				answers = answers[:1]
				answers[0].Header.Flags |= netlink.DumpInterrupted
			}
			return answers, nil
		})
		if _, err := c.Ensure(guarded()); !errors.Is(err, want) || *writes > 0 {
			t.Errorf("got %v and %d writes, want %v and none", err, *writes, want)
		}
	}
}

func TestKernelWithoutNFTables(t *testing.T) {
	isolated(t)
	without := func() (*Conn, *int) {
		c, writes := &Conn{}, new(int)
		must(t, c.open(nftables.WithTestDial(func(requests []netlink.Message) ([]netlink.Message, error) {
			*writes += len(requests) - 1
			return refuse(unix.EINVAL)
		})))
		return c, writes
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
