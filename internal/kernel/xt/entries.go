package xt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"unsafe"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// The functions here read a legacy table from the kernel, with no program and no
// lock. The table must be one of LegacyTables, or the kernel creates it.

// The socket options, which both families number alike.
const getInfo, getEntries = 64, 65

// legacyInfo is the kernel's ipt_getinfo.
type legacyInfo struct {
	Name  [32]byte
	Hooks uint32
	// Starts and Policies are the offsets of each built-in chain's first and last entry.
	Starts, Policies [5]uint32
	Rules, Size      uint32
}

func getOption(f inet.Family, option uintptr, value unsafe.Pointer, size uint32) error {
	fd, err := unix.Socket([2]int{unix.AF_INET, unix.AF_INET6}[f], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	level := [2]uintptr{unix.IPPROTO_IP, unix.IPPROTO_IPV6}[f]
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), level, option, uintptr(value), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func readInfo(f inet.Family, table string) (info legacyInfo, err error) {
	copy(info.Name[:31], table)
	err = getOption(f, getInfo, unsafe.Pointer(&info), uint32(unsafe.Sizeof(info)))
	return info, err
}

// legacyTable is a table as the kernel keeps it.
type legacyTable struct {
	legacyInfo
	family  inet.Family
	entries []byte
}

func readLegacy(f inet.Family, table string) (t legacyTable, err error) {
	const headerSize, tries = 40, 5 // of ipt_get_entries
	for range tries {
		t.legacyInfo, err = readInfo(f, table)
		if err != nil {
			break
		}
		buffer := make([]byte, headerSize+t.Size)
		binary.NativeEndian.PutUint32(buffer[copy(buffer, t.Name[:]):], t.Size)
		t.family, t.entries = f, buffer[headerSize:]
		err = getOption(f, getEntries, unsafe.Pointer(&buffer[0]), uint32(len(buffer)))
		if !errors.Is(err, unix.EAGAIN) { // which means that the size has changed
			break
		}
	}
	if err != nil {
		return legacyTable{}, fmt.Errorf("reading table %s of %s: %w", table, Tool{Legacy, f}, err)
	}
	return t, nil
}

// legacyEntry is a rule, a policy, or the start or end of a chain.
type legacyEntry struct {
	offset, next int
	counters     []byte
	// target is empty for a verdict, which is then the start of data.
	target string
	data   []byte
}

// from yields the entries from an offset on.
func (t legacyTable) from(offset int) iter.Seq[legacyEntry] {
	// These are places in ipt_entry and ip6t_entry, and in xt_entry_target.
	sizes, counters := [2]int{88, 140}[t.family], [2]int{96, 152}[t.family]
	const countersSize, nameStart, nameEnd, dataStart = 16, 2, 31, 32
	return func(yield func(legacyEntry) bool) {
		for offset+counters+countersSize <= len(t.entries) {
			b := t.entries[offset:]
			target, size := int(binary.NativeEndian.Uint16(b[sizes:])), int(binary.NativeEndian.Uint16(b[sizes+2:]))
			if target+dataStart > size || size > len(b) {
				return
			}
			name := untilZero(b[target+nameStart : target+nameEnd])
			if !yield(legacyEntry{offset, offset + size, b[counters:][:countersSize], name, b[target+dataStart : size]}) {
				return
			}
			offset += size
		}
	}
}

func untilZero(b []byte) string {
	text, _, _ := bytes.Cut(b, []byte{0})
	return string(text)
}

// Fingerprint changes with a legacy table, whose changes the kernel does not announce.
type Fingerprint struct {
	info legacyInfo
	// Partial is set for a table too large to be read. Its fingerprint has only the
	// number and size of its rules, and where its built-in chains are.
	Partial  bool
	checksum uint32
}

// LegacyFingerprint reads the rules of a table of up to limit bytes.
func LegacyFingerprint(f inet.Family, table string, limit uint32) Fingerprint {
	if info, err := readInfo(f, table); err != nil || info.Size > limit {
		return Fingerprint{info: info, Partial: true}
	}
	t, err := readLegacy(f, table)
	for e := range t.from(0) {
		clear(e.counters)
	}
	return Fingerprint{t.legacyInfo, err != nil, crc32.ChecksumIEEE(t.entries)}
}
