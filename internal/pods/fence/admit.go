package fence

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"net"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
)

// Patience is how long an ADD waits for the daemon's verdict. After that the pod starts closed.
const Patience = 2 * time.Second

// Arrival is a pod that has its veth and its leases, and is not yet on the bridge.
type Arrival struct {
	Veth, Namespace string
	MAC             inet.MAC
	Addresses       []netip.Addr
}

// Admit fences a pod in, and calls record, which makes it known to the daemon.
//
// There is no lock, which a stopped process could hold. The daemon writes the notice, and then reads the sets and the
// records. This writes the record and the sets, and then reads the notice again. So one of the two sees the other's change.
func Admit(conn *nft.Conn, pod Arrival, record func() error) (Admission, error) {
	// Once there is a record, the daemon removes what tells that the addresses have a past.
	if _, exists := readNotice(); exists {
		if err := forget(conn, pod.Addresses); err != nil {
			return Admission{}, err
		}
	}
	if err := record(); err != nil {
		return Admission{}, err
	}
	notice, exists := readNotice()
	if !exists {
		return Admission{}, nil
	}
	port := Port{
		Veth: pod.Veth, MACs: []inet.MAC{pod.MAC}, Addresses: pod.Addresses,
		Free: notice.Frees(pod.Namespace), Router: slices.Contains(notice.Routers, pod.Namespace),
	}
	settled, err := enter(conn, port)
	if err != nil {
		return Admission{}, err
	}
	if now, exists := readNotice(); port.Free && exists && !now.Frees(pod.Namespace) {
		port.Free = false
		if err := forget(conn, pod.Addresses); err != nil {
			return Admission{}, err
		}
		if _, err := enter(conn, port); err != nil {
			return Admission{}, err
		}
	}
	return knock(pod.Veth, !settled || !port.Free), nil
}

// enter reports false if the daemon has yet to make the rules.
func enter(conn *nft.Conn, port Port) (settled bool, err error) {
	content := Content{}
	port.AddTo(content)
	settled = true
	for _, table := range []nft.TableID{Frames, Verdicts} {
		switch err := Write(conn, table, content, nil); {
		case errors.Is(err, unix.ENOENT):
			settled = settled && table != Verdicts
		case err != nil:
			return false, fmt.Errorf("network policy: %w", err)
		}
	}
	return settled, nil
}

// forget takes from addresses what their last pod was allowed, and its connections. The daemon does that soon after a DEL,
// so there is work only while it is down. It looks first, since a deletion makes closing the socket take 10 ms.
func forget(conn *nft.Conn, addresses []netip.Addr) error {
	var known bool
	for _, a := range addresses {
		for _, set := range []string{Free[inet.FamilyOf(a)], Judged[inet.FamilyOf(a)]} {
			e, exists, err := conn.Element(Verdicts, set, string(a.AsSlice()))
			if exists {
				known, err = true, Write(conn, Verdicts, nil, Content{set: {e}})
			}
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return fmt.Errorf("network policy: %w", err)
			}
		}
	}
	if !known {
		return nil
	}
	err := conntrack.Delete(conn, conntrack.Filter{}, func(f conntrack.Flow) bool {
		return slices.Contains(addresses, f.Original.Source.Addr()) || slices.Contains(addresses, f.Reply.Source.Addr())
	})
	// That is a kernel without nf_conntrack_netlink, which the daemon reports. It must not stop every pod.
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}

// Admission is an ADD's wait for the daemon. The zero Admission has none.
type Admission struct {
	daemon net.Conn
}

// knock tells the daemon, which works while the ADD goes on. Even a free pod is its concern, as another's peer.
func knock(veth string, wait bool) Admission {
	daemon, err := net.DialTimeout("unix", layout.PolicySocket, Patience)
	if err != nil {
		return Admission{}
	}
	_ = daemon.SetDeadline(time.Now().Add(Patience))
	if _, err := io.WriteString(daemon, veth+"\n"); err != nil || !wait {
		_ = daemon.Close()
		return Admission{}
	}
	return Admission{daemon}
}

// Wait returns when the daemon has judged the pod, has ended, or has taken too long.
func (a Admission) Wait() {
	if a.daemon != nil {
		_, _ = a.daemon.Read(make([]byte, 1))
	}
}

// Close gives the wait up.
func (a Admission) Close() {
	if a.daemon != nil {
		_ = a.daemon.Close()
	}
}
