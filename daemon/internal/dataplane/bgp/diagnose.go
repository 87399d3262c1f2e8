package bgp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/tcpsign"
	"k3snet.io/k3snet/internal/textfile"
)

// notified is a router's reason for ending the session.
type notified struct{ *bgp.BGPNotification }

func (n notified) Error() string {
	return fmt.Sprintf("the router ended the session: %s", bgp.NewNotificationErrorCode(n.ErrorCode, n.ErrorSubcode))
}

func wrongASN(has, given uint32) error {
	return bgp.NewMessageError(bgp.BGP_ERROR_OPEN_MESSAGE_ERROR, bgp.BGP_ERROR_SUB_BAD_PEER_AS, nil,
		fmt.Sprintf("the router is in AS %d, but bgp.peers says %d", has, given))
}

// diagnose names the likely cause of a failure.
func (c *connection) diagnose(ctx context.Context, err error) error {
	n, _ := errors.AsType[notified](err)
	timedOut := errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded)
	closed := errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
	switch {
	case n.BGPNotification != nil && n.ErrorCode == bgp.BGP_ERROR_OPEN_MESSAGE_ERROR && n.ErrorSubcode == bgp.BGP_ERROR_SUB_BAD_PEER_AS:
		return fmt.Errorf("the router expects %s in another AS than %d, which bgp.asn says", c.local, c.cfg.ASN)
	case errors.Is(err, unix.ECONNREFUSED):
		return errNoListener
	case timedOut && c.conn == nil:
		return c.diagnoseSilence(ctx)
	case timedOut:
		return errors.New("the router has fallen silent")
	case closed && !c.opened:
		return fmt.Errorf("the router closes the connection, as when it has no neighbour %s", c.local)
	case closed:
		return errors.New("the router has closed the connection")
	}
	return err
}

var errNoListener = fmt.Errorf("nothing listens on the router's TCP port %d", port)

// diagnoseSilence knocks with no signature. Either kernel ignores what is not signed as it expects, even a refusal.
func (c *connection) diagnoseSilence(ctx context.Context) error {
	knock := func(port uint16) error {
		conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "tcp", netip.AddrPortFrom(c.router.Address, port).String())
		if err == nil {
			_ = conn.Close()
		}
		return err
	}
	cause := "it wants a password (bgp.passwordFile)"
	if c.signed {
		cause = "the password is wrong"
		if err := knock(port); err == nil {
			return errors.New("the router has no password for this node, but bgp.passwordFile gives one")
		} else if errors.Is(err, unix.ECONNREFUSED) {
			return errNoListener
		}
	}
	const discard = 9
	if err := knock(discard); err != nil && !errors.Is(err, unix.ECONNREFUSED) {
		return fmt.Errorf("the router does not answer: it is down or filtered, or %s", cause)
	}
	return fmt.Errorf("the router is up but silent on TCP port %d, as when %s", port, cause)
}

// readPassword is called for each attempt, so that a Secret can change. Its errors never repeat the content.
func readPassword(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	data, err := textfile.ReadRegular(path, 1<<10)
	password := strings.TrimSpace(string(data))
	if err == nil && (password == "" || len(password) > tcpsign.MaxPassword || strings.ContainsAny(password, "\r\n")) {
		err = fmt.Errorf("%s must hold one line of 1 to %d bytes", path, tcpsign.MaxPassword)
	}
	if err != nil {
		return "", fmt.Errorf("bgp.passwordFile: %w", err)
	}
	return password, nil
}
