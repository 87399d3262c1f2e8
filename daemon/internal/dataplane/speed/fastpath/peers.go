package fastpath

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"

	"k3snet.io/k3snet/internal/inet"
)

// Peer is one podCIDR of another node that is reached in clear. No other takes the fast path.
type Peer struct {
	PodCIDR netip.Prefix
	// Direct means a plain route. Otherwise the way is VXLAN, to Address and MAC.
	Direct  bool
	Address netip.Addr
	MAC     inet.MAC
}

func (p Peer) vtepKey() vtepKey { return vtepKey{MAC: p.MAC, V6: uint16(inet.FamilyOf(p.Address))} }

// ChangePeers costs only what has changed. It also makes up for writes that have failed before.
func (f *FastPath) ChangePeers(added, removed []Peer) error {
	for _, p := range removed {
		if p.Direct {
			f.direct.remove(prefixKeyOf(p.PodCIDR))
		} else {
			f.vteps.remove(p.vtepKey())
		}
	}
	for _, p := range added {
		if p.Direct {
			f.direct.add(prefixKeyOf(p.PodCIDR), 1)
		} else {
			f.vteps.add(p.vtepKey(), vtep{Remote: addressOf(p.Address)})
		}
	}
	err := errors.Join(f.vteps.flush(), f.direct.flush())
	if len(removed) > 0 {
		err = errors.Join(err, f.EndPermits())
	}
	if err != nil {
		return fmt.Errorf("writing the peers: %w", err)
	}
	return nil
}

// HasPeers reports whether there are any, and any that are Direct.
func (f *FastPath) HasPeers() (some, direct bool) {
	return len(f.vteps.users)+len(f.direct.users) > 0, len(f.direct.users) > 0
}

// A peerMap counts the users of each key, since a node's podCIDRs may share one.
type peerMap[K comparable, V any] struct {
	kernel *ebpf.Map
	users  map[K]int
	// unwritten has nil for a key to delete.
	unwritten map[K]*V
}

func newPeerMap[K comparable, V any](m *ebpf.Map) peerMap[K, V] {
	return peerMap[K, V]{kernel: m, users: map[K]int{}, unwritten: map[K]*V{}}
}

func (m *peerMap[K, V]) add(key K, value V) {
	m.users[key]++
	m.unwritten[key] = &value
}

func (m *peerMap[K, V]) remove(key K) {
	if m.users[key]--; m.users[key] == 0 {
		delete(m.users, key)
		m.unwritten[key] = nil
	}
}

// flush returns the last error.
func (m *peerMap[K, V]) flush() (failed error) {
	left := map[K]*V{}
	for key, value := range m.unwritten {
		var err error
		if value == nil {
			err = m.kernel.Delete(key)
		} else {
			err = m.kernel.Put(key, *value)
		}
		if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			left[key], failed = value, err
		}
	}
	m.unwritten = left
	return failed
}
