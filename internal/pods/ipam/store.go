// Package ipam keeps address leases in the format of the host-local plugin,
// under host-local's lock, so that either can carry on from the other.
package ipam

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"k3snet.io/k3snet/internal/kernel/files"
)

// The ways in which an address can be unavailable.
var (
	ErrExhausted = errors.New("no free address")
	ErrTaken     = errors.New("address in use")
)

// Owner is the attachment that holds a lease. It is zero for a damaged lease,
// and lacks IfName in leases from old versions of host-local.
type Owner struct {
	ContainerID, IfName string
}

// Is reports whether a lease that names o belongs to the attachment.
func (o Owner) Is(attachment Owner) bool {
	return o.ContainerID != "" && o.ContainerID == attachment.ContainerID && (o.IfName == "" || o.IfName == attachment.IfName)
}

func (o Owner) encode() []byte { return []byte(o.ContainerID + "\r\n" + o.IfName) }

func parseOwner(data []byte) Owner {
	// A power cut can leave a file of NUL bytes.
	fields := strings.FieldsFunc(string(data), func(r rune) bool { return r <= ' ' || r == '\ufeff' })
	switch len(fields) {
	case 1:
		return Owner{ContainerID: fields[0]}
	case 2:
		return Owner{ContainerID: fields[0], IfName: fields[1]}
	}
	return Owner{}
}

// Dir is a network's lease directory. Reading it needs no lock.
type Dir string

func (d Dir) path(a netip.Addr) string { return string(d) + "/" + a.String() }

// Addresses lists the leased addresses.
func (d Dir) Addresses() ([]netip.Addr, error) {
	names, err := files.Names(string(d))
	var addrs []netip.Addr
	for _, name := range names {
		if a, err := netip.ParseAddr(name); err == nil && a.String() == name {
			addrs = append(addrs, a)
		}
	}
	return addrs, err
}

// Owner reads one lease. The error wraps fs.ErrNotExist if there is none.
func (d Dir) Owner(a netip.Addr) (Owner, error) {
	data, err := files.Read(d.path(a), files.MaxState)
	return parseOwner(data), err
}

// Leases reads all leases.
func (d Dir) Leases() (map[netip.Addr]Owner, error) {
	addrs, err := d.Addresses()
	if err != nil {
		return nil, err
	}
	leases := make(map[netip.Addr]Owner, len(addrs))
	for _, a := range addrs {
		// One that cannot be read counts as damaged.
		if owner, err := d.Owner(a); !errors.Is(err, fs.ErrNotExist) {
			leases[a] = owner
		}
	}
	return leases, nil
}

// sealTime is the modification time that Close gives a directory whose leases
// are known to cover every pod. Any change by another hand, and any that was
// cut short, leaves the present time there instead. So one stat tells an ADD
// whether it can trust the directory or must compare it with the kernel.
const sealTime = 1_000_000_000

// Store is a lease directory with its lock held.
type Store struct {
	Dir
	// Sealed says that no lease has been lost since the last comparison with
	// the kernel. The caller sets it after such a comparison.
	Sealed bool

	unlock func()
}

// Open locks the directory, and makes it if need be.
func (d Dir) Open(ctx context.Context) (*Store, error) {
	unlock, err := files.Lock(ctx, string(d)+"/lock")
	if err != nil {
		return nil, err
	}
	return &Store{Dir: d, Sealed: d.sealed(), unlock: unlock}, nil
}

func (d Dir) sealed() bool {
	info, err := os.Stat(string(d))
	return err == nil && info.ModTime().Unix() == sealTime
}

// Close releases the lock.
func (s *Store) Close() {
	if s.Sealed && !s.sealed() {
		// If this fails, the next ADD merely does more work.
		_ = os.Chtimes(string(s.Dir), time.Time{}, time.Unix(sealTime, 0))
	}
	s.unlock()
}

// Next leases the first free address after the cursor of range set number set.
func (s *Store) Next(set int, p Pool, owner Owner) (netip.Addr, error) {
	cursor := s.cursor(set)
	previous, _ := files.Read(cursor, files.MaxState)
	last, _ := netip.ParseAddr(strings.TrimSpace(string(previous)))
	start := p.after(last)
	for a := start; ; {
		if p.Contains(a) {
			err := s.create(a, owner)
			if err == nil {
				moveCursor(cursor, len(previous), a)
				return a, nil
			} else if !errors.Is(err, fs.ErrExist) {
				return netip.Addr{}, err
			}
		}
		a = p.after(a)
		if a == start {
			return netip.Addr{}, p.exhausted()
		}
	}
}

func (s *Store) cursor(set int) string {
	return string(s.Dir) + "/last_reserved_ip." + strconv.Itoa(set)
}

// GoOnFrom makes Next start after a.
func (s *Store) GoOnFrom(set int, a netip.Addr) { moveCursor(s.cursor(set), math.MaxInt, a) }

// moveCursor does its best: a lost cursor only changes the order of addresses.
func moveCursor(path string, oldLength int, a netip.Addr) {
	text := a.String()
	flags := os.O_CREATE
	if len(text) < oldLength {
		// Only when needed, since ext4 flushes a truncated file as it is closed.
		flags |= os.O_TRUNC
	}
	_ = files.WriteInPlace(path, flags, []byte(text))
}

// Take leases one particular address.
func (s *Store) Take(a netip.Addr, owner Owner) error {
	err := s.create(a, owner)
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if holder, _ := s.Owner(a); !holder.Is(owner) {
		return fmt.Errorf("%w: %s is leased to container %q", ErrTaken, a, holder.ContainerID)
	}
	return nil
}

func (s *Store) create(a netip.Addr, owner Owner) error {
	err := files.WriteInPlace(s.path(a), os.O_CREATE|os.O_EXCL, owner.encode())
	if err != nil && !errors.Is(err, fs.ErrExist) {
		_ = s.Drop(a)
	}
	return err
}

// Restore writes a lease, whatever was there.
func (s *Store) Restore(a netip.Addr, owner Owner) error {
	err := files.WriteInPlace(s.path(a), os.O_CREATE|os.O_TRUNC, owner.encode())
	if err != nil {
		s.Sealed = false
	}
	return err
}

// Drop deletes a lease, whoever holds it.
func (s *Store) Drop(a netip.Addr) error { return files.Remove(s.path(a)) }
