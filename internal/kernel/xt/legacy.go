package xt

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// LegacyTables reads the kernel's list, because iptables-legacy would create any
// table that it is asked about.
func LegacyTables(f inet.Family) []string {
	names, _ := os.ReadFile([2]string{"/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"}[f])
	return strings.Fields(string(names))
}

// Listing is a table as "iptables -S" prints it.
type Listing struct {
	Tool         Tool
	Table, Rules string
}

// ListLegacy returns the tables of iptables-legacy that can drop packets.
func ListLegacy(ctx context.Context) (tables []Listing, err error) {
	for _, f := range inet.Families {
		t := Tool{Legacy, f}
		for _, table := range LegacyTables(f) {
			if table == "nat" {
				continue
			}
			path, failed := t.Program(ctx)
			if failed != nil {
				return tables, failed
			}
			rules, failed := run(ctx, path, "", "-w", strconv.Itoa(LockSeconds), "-t", table, "-S")
			tables, err = append(tables, Listing{t, table, rules}), errors.Join(err, failed)
		}
	}
	return tables, err
}

// Fingerprint changes with most changes to a legacy table, which the kernel does
// not announce. It is the kernel's ipt_getinfo: a name, then the offsets of the
// built-in chains, the number of rules and their size.
type Fingerprint [84]byte

// LegacyFingerprint runs no program, takes no lock and reads no rule. The table
// must be one of LegacyTables, or the kernel creates it.
func LegacyFingerprint(f inet.Family, table string) (info Fingerprint) {
	copy(info[:31], table)
	fd, err := unix.Socket([2]int{unix.AF_INET, unix.AF_INET6}[f], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info
	}
	defer func() { _ = unix.Close(fd) }()
	const getInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	size := uint32(len(info))
	level := [2]uintptr{unix.IPPROTO_IP, unix.IPPROTO_IPV6}[f]
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), level, getInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info
}
