// Package fastpath lets established pod flows skip the node's network stack.
//
// It is a cache over the ordinary kernel state, which stays complete: a packet
// skips netfilter only if a packet of its flow got through netfilter in the
// last second. bpf/fastpath.c has the programs; this package loads them and
// tells them which devices and peers to serve. Nothing is read or allocated
// before Open.
package fastpath

import (
	"bytes"
	_ "embed" // for the compiled programs
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/tc"
)

//go:generate bpf/build.sh

//go:embed bpf/fastpath.o
var object []byte

// State is what the fast path should serve. The bridge's ports, their shaping
// and the tunnels' VNI, port and MAC are read from the kernel.
type State struct {
	Bridge   string
	PodCIDRs []netip.Prefix
	// Uplinks are the ifindexes of the devices that lead to the peers.
	Uplinks []int
	Tunnels []Tunnel
	// Peers lists those reached in clear. No other peer takes the fast path.
	Peers []Peer
}

// Tunnel is a VXLAN device. There is at most one for each underlay family.
type Tunnel struct {
	Index int
	// Local is the address on the uplink at which its packets arrive.
	Local netip.Addr
	// DeviceOnly leaves encapsulation to the device.
	DeviceOnly bool
}

// Peer is one podCIDR of another node.
type Peer struct {
	PodCIDR netip.Prefix
	// Direct means a plain route. Otherwise the way is VXLAN, to Address and MAC.
	Direct  bool
	Address netip.Addr
	MAC     inet.MAC
}

// Result says what an Apply has left in force.
type Result struct {
	// Pods take the fast path. Shaped ones have traffic control, and do not.
	Pods, Shaped int
	// Limits names what is left to the kernel, and why.
	Limits []string
	// Again, if not zero, is when to call Apply for ports that are still new.
	Again time.Duration
}

// Counters are totals since Open.
type Counters struct {
	// Local, VXLAN and Direct count packets that skipped netfilter.
	Local, VXLAN, Direct uint64
	// Encapsulated and Decapsulated count those that skipped the VXLAN device.
	Encapsulated, Decapsulated uint64
	Permits                    uint64
}

// FastPath is the loaded programs. Only Counters may be called concurrently.
type FastPath struct {
	programs *ebpf.Collection
	closing  sync.Mutex // keeps Counters off programs that are being closed
	clsact   bool       // the kernel has no tcx

	settings settings
	doors    map[int]*openDoor // by ifindex
	nextTag  uint32
	seen     map[int]time.Time // when each port was first listed
	peers    []Peer
	vteps    map[vtepKey]address
	direct   map[prefixKey]uint8
}

// Open loads the programs; they see no packet before Apply.
func Open() (*FastPath, error) {
	// Loading reads megabytes of the kernel's type information.
	defer debug.FreeOSMemory()
	spec, err := ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
	if err != nil {
		return nil, fmt.Errorf("reading the programs: %w", err)
	}
	programs, err := ebpf.NewCollection(spec)
	if err != nil {
		return nil, refusal(err)
	}
	f := &FastPath{
		programs: programs, nextTag: firstDoorTag,
		doors: map[int]*openDoor{}, vteps: map[vtepKey]address{}, direct: map[prefixKey]uint8{},
	}
	// Under clsact, the programs of a daemon that was killed still run.
	if err := tc.EachClsact(f.idleFilters); err != nil {
		programs.Close()
		return nil, err
	}
	return f, nil
}

func refusal(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("the daemon may not load BPF programs, for which it needs SYS_ADMIN and NET_ADMIN: %w", err)
	}
	return fmt.Errorf("the kernel refused the programs, which need 64-bit Linux 6.1 or later with BTF, "+
		"the BPF JIT and nf_conntrack loaded: %w", err)
}

// Apply makes the fast path serve want, writing only what differs. A device or
// peer that fails is left to the kernel, and the others are served.
func (f *FastPath) Apply(want State) (Result, error) {
	found, err := f.find(want)
	if err == nil {
		err = relaxConntrack(want.PodCIDRs)
	}
	if err == nil {
		err = readSysctls(&found.settings)
	}
	if err != nil {
		return Result{}, errors.Join(err, f.closeDoors(nil, true))
	}

	stale, peersErr := f.setPeers(want.Peers)
	if len(f.direct) > 0 {
		found.settings.AnyDirect = 1
	}
	found.settings.Generation = f.settings.Generation
	if found.settings != f.settings {
		f.settings, stale = found.settings, true
	}
	if err := f.closeDoors(found.doors, stale); err != nil {
		return Result{}, err
	}
	err = errors.Join(peersErr, f.openDoors(found.doors))
	for _, d := range f.doors {
		if d.kind == kindPod {
			found.result.Pods++
		}
	}
	return found.result, err
}

// endPermits writes the settings under a new generation.
func (f *FastPath) endPermits() error {
	f.settings.Generation++
	if err := f.programs.Maps["settings"].Put(uint32(0), f.settings); err != nil {
		f.settings = settings{Generation: f.settings.Generation} // so that Apply tries again
		return fmt.Errorf("writing the settings: %w", err)
	}
	return nil
}

// setPeers reports whether a peer has gone or changed.
func (f *FastPath) setPeers(peers []Peer) (stale bool, err error) {
	if f.peers != nil && slices.Equal(peers, f.peers) {
		return false, nil
	}
	vteps, direct := map[vtepKey]address{}, map[prefixKey]uint8{}
	for _, p := range peers {
		if p.Direct {
			direct[prefixKeyOf(p.PodCIDR)] = 1
		} else {
			vteps[vtepKey{MAC: p.MAC, V6: uint16(inet.FamilyOf(p.Address))}] = addressOf(p.Address)
		}
	}
	staleVTEP, vtepErr := syncMap(f.programs.Maps["vteps"], f.vteps, vteps, func(a address) any { return vtep{Remote: a} })
	staleDirect, directErr := syncMap(f.programs.Maps["direct"], f.direct, direct, func(v uint8) any { return v })
	f.peers = nil
	if err := errors.Join(vtepErr, directErr); err != nil {
		return true, fmt.Errorf("writing the peers: %w", err)
	}
	f.peers = append([]Peer{}, peers...)
	return staleVTEP || staleDirect, nil
}

// Counters reads the totals.
func (f *FastPath) Counters() (Counters, error) {
	f.closing.Lock()
	defer f.closing.Unlock()
	var c Counters
	for i, total := range []*uint64{&c.Local, &c.VXLAN, &c.Direct, &c.Encapsulated, &c.Decapsulated, &c.Permits} {
		var perCPU []uint64
		if err := f.programs.Maps["counters"].Lookup(uint32(i), &perCPU); err != nil {
			return c, fmt.Errorf("reading the counters: %w", err)
		}
		for _, n := range perCPU {
			*total += n
		}
	}
	return c, nil
}

// Close gives every flow back to the kernel. It keeps conntrack relaxed, which
// those flows still need.
func (f *FastPath) Close() error {
	err := f.closeDoors(nil, true)
	f.closing.Lock()
	defer f.closing.Unlock()
	f.programs.Close()
	return err
}

// Owned returns what a fast path, now closed or killed, may have left on the
// node. The item has a name only if one is known to have run since the last
// reboot. Removing it needs NET_ADMIN only, and writes nothing where there
// never was one.
func Owned() []kernel.Item {
	item := kernel.Item{Remove: func() error {
		if err := tc.EachClsact(ourFilters.Remove); err != nil {
			return err
		}
		return restoreConntrack()
	}}
	if files.Exists(savedPath) {
		item.Name = "the fast path and its conntrack settings"
	}
	return []kernel.Item{item}
}
