// Package fastpath lets established pod flows skip the node's network stack.
//
// It is a cache over the ordinary kernel state, which stays complete: a packet
// skips netfilter only if a packet of its flow got through netfilter in the
// last second, and conntrack is told afterwards what it has missed. bpf/fastpath.c
// has the programs; this package loads them and tells them which devices and
// peers to serve. Nothing is read or allocated before Open.
//
// A busy connection gets a lease, and each of its directions a permit for a second.
// A permit holds on one device only, so a pod that copies another's addresses cannot
// use it. It covers no packet larger than one that got through, which leaves every
// MTU to the kernel. All end when a pod goes, a peer, a tunnel or a neighbour's MAC
// changes, or a router says that a packet was too big.
//
// The compiled programs are committed, so a build needs no clang. After a change to the C,
// run scripts/tools.sh bpf and go generate. It is under the GPL as well as BSD's licence,
// because the kernel lets no other program read its memory.
package fastpath

import (
	"bytes"
	"context"
	_ "embed" // for the compiled programs
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/kernel/tc"
)

//go:generate bpf/build.sh

//go:embed bpf/fastpath.o
var object []byte

// State is what the fast path should serve. The bridge's ports, their shaping
// and the tunnels' VNI, port and MAC are read from the kernel.
type State struct {
	Bridge string
	// Uplinks are the ifindexes of the devices that lead to the peers.
	Uplinks []int
	Tunnels []Tunnel
	// AnyDirect is set if some peer is reached by a plain route.
	AnyDirect bool
	// OnTrial leaves encapsulation to the devices, for all packets but Check's.
	OnTrial bool
}

// Tunnel is a VXLAN device. There is at most one for each underlay family.
type Tunnel struct {
	Index int
	// Local is the address on the uplink at which its packets arrive.
	Local netip.Addr
	// DeviceOnly leaves encapsulation to the device.
	DeviceOnly bool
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

// FastPath is the loaded programs. Sweep, EndPermits, Check and Counters may be called at any time.
type FastPath struct {
	programs *ebpf.Collection
	tcx      tc.ProgramIDs // nil if the kernel has none
	vteps    peerMap[vtepKey, vtep]
	direct   peerMap[prefixKey, uint8]
	seen     map[int]time.Time // when each port was first listed

	doorsMu sync.Mutex
	doors   map[int]door // by ifindex
	nextTag uint32
	orders  *packet.Socket

	mapsMu   sync.Mutex // also keeps readers off maps that are being closed
	settings settings
}

// Open loads the programs; they see no packet before Apply.
func Open(ctx context.Context) (*FastPath, error) {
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
		programs: programs, doors: map[int]door{}, nextTag: firstDoorTag,
		vteps: newPeerMap[vtepKey, vtep](programs.Maps["vteps"]), direct: newPeerMap[prefixKey, uint8](programs.Maps["direct"]),
	}
	if f.tcx, err = idsOf(programs); err == nil {
		err = retire(ctx, f.idle)
	}
	if err == nil {
		f.orders, err = packet.Open()
	}
	if err != nil {
		programs.Close()
		return nil, err
	}
	return f, nil
}

func refusal(err error) error {
	const rights = "the capabilities BPF and PERFMON, or SYS_ADMIN"
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("the daemon may not load BPF programs, for which it needs %s: %w", rights, err)
	}
	return fmt.Errorf("the kernel refused the programs, which need %s; and 64-bit Linux 6.1 or later "+
		"with BTF, the BPF JIT and no lockdown for confidentiality: %w", rights, err)
}

// Apply makes the fast path serve want, writing only what differs. A device
// that fails is left to the kernel, and the others are served.
func (f *FastPath) Apply(ctx context.Context, want State) (Result, error) {
	found, err := f.find(want)
	if err == nil {
		err = f.configure(found.settings)
	}
	f.doorsMu.Lock()
	defer f.doorsMu.Unlock()
	if err != nil {
		return Result{}, errors.Join(err, f.closeDoors(nil))
	}
	if err := f.closeDoors(found.doors); err != nil {
		return Result{}, err
	}
	first := len(f.doors) == 0
	err = f.openDoors(ctx, found.doors)
	if first {
		err = errors.Join(err, f.sweepBy(orderBegin, f.doors))
	}
	for _, d := range f.doors {
		if d.kind == kindPod {
			found.result.Pods++
		}
	}
	return found.result, err
}

// configure ends all permits if the settings change.
func (f *FastPath) configure(s settings) error {
	f.mapsMu.Lock()
	defer f.mapsMu.Unlock()
	if s.Generation = f.settings.Generation; s == f.settings {
		return nil
	}
	return f.write(s)
}

// EndPermits sends the next packet of each flow through the kernel.
func (f *FastPath) EndPermits() error {
	f.mapsMu.Lock()
	defer f.mapsMu.Unlock()
	return f.write(f.settings)
}

// write writes settings under a new generation.
func (f *FastPath) write(s settings) error {
	s.Generation++
	if err := f.programs.Maps["settings"].Put(uint32(0), s); err != nil {
		return fmt.Errorf("writing the settings: %w", err)
	}
	f.settings = s
	return nil
}

// Counters reads the totals.
func (f *FastPath) Counters() (Counters, error) {
	f.mapsMu.Lock()
	defer f.mapsMu.Unlock()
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

// Close gives every connection back to the kernel. Filters stay on their devices
// and do nothing, so the time that this takes does not grow with the pods.
func (f *FastPath) Close() error {
	f.doorsMu.Lock()
	defer f.doorsMu.Unlock()
	err := f.sweepBy(orderStop, f.doors)
	if err == nil {
		err = f.detachAtClose()
	}
	clear(f.doors)
	f.orders.Close()
	f.mapsMu.Lock()
	defer f.mapsMu.Unlock()
	f.programs.Close()
	return err
}

// Owned returns what a fast path, now closed or killed, has left on the node.
// Stopping it needs no right to BPF.
func Owned(ctx context.Context) ([]kernel.Item, error) {
	indexes, err := filtered()
	if len(indexes) == 0 && !files.Exists(recordPath) && !files.Exists(savedPath) {
		return nil, err
	}
	return []kernel.Item{{Name: "the fast path", Remove: func() error { return retire(ctx, ourFilters.Remove) }}}, err
}
