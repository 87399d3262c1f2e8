// Package tcpsign prepares the socket of a BGP session.
package tcpsign

import (
	"cmp"
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// MaxPassword is the kernel's limit, in bytes.
const MaxPassword = unix.TCP_MD5SIG_MAXKEYLEN

// Control returns a net.Dialer's function of that name. It signs segments for the peer with the password, if there is one, and
// sends them with the hop limit that a router's TTL security asks for.
func Control(peer netip.Addr, password string) func(_, _ string, conn syscall.RawConn) error {
	// A sockaddr's address follows its port, and in IPv6 the flow label too.
	family, level, option, offset := uint16(unix.AF_INET), unix.IPPROTO_IP, unix.IP_TTL, 2
	if peer.Is6() {
		family, level, option, offset = unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, 6
	}
	signature := unix.TCPMD5Sig{Keylen: uint16(len(password))}
	signature.Addr.Family = family
	copy(signature.Addr.Data[offset:], peer.AsSlice())
	copy(signature.Key[:], password)

	return func(_, _ string, conn syscall.RawConn) (err error) {
		controlErr := conn.Control(func(fd uintptr) {
			if err = unix.SetsockoptInt(int(fd), level, option, 255); err != nil || password == "" {
				return
			}
			if err = unix.SetsockoptTCPMD5Sig(int(fd), unix.IPPROTO_TCP, unix.TCP_MD5SIG, &signature); err != nil {
				err = fmt.Errorf("the kernel takes no password (it needs CONFIG_TCP_MD5SIG, and refuses in FIPS mode): %w", err)
			}
		})
		return cmp.Or(controlErr, err)
	}
}
