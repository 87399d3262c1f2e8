package fastpath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"k3snet.io/k3snet/internal/kernel/tc"
)

// The programs are clsact filters, and not tcx links, for three reasons. They have
// to outlive a daemon that is killed. NET_ADMIN is enough to find and remove them.
// And a device with tcx waits for the kernel when it is deleted.

// programPrefix starts the name of each program and of its filter.
const programPrefix = "k3snet_"

const ourFilters = tc.Programs(programPrefix)

// A door is a device that has the programs. Flows enter and leave the fast path
// through doors, and a packet's tag says by which one it came.
type door struct {
	kind kind
	tag  uint32
}

// A device is one that should have the programs.
type device struct {
	kind kind
	name string
	// filters counts those of ours that it has.
	filters int
}

// closeDoors takes the programs off every device but those in keep.
func (f *FastPath) closeDoors(keep map[int]device) error {
	var errs []error
	closing := map[int]door{}
	for index, d := range f.doors {
		if kept := keep[index]; kept.kind != d.kind || kept.filters != 2 {
			closing[index] = d
			delete(f.doors, index)
			errs = append(errs, f.forget(index, d))
		}
	}
	if len(closing) == 0 {
		return nil
	}
	errs = append(errs, f.EndPermits(), f.sweepBy(orderBegin, f.doors, closing))
	for index := range closing {
		errs = append(errs, f.idle(index))
	}
	return errors.Join(errs...)
}

// forget stops new permits through a door.
func (f *FastPath) forget(index int, d door) error {
	err := f.programs.Maps["tags"].Delete(uint32(index))
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		err = nil
	}
	return errors.Join(err, f.programs.Maps["doors"].Put(d.tag, doorEntry{}))
}

// openDoors puts the programs on the devices that lack them.
func (f *FastPath) openDoors(want map[int]device) error {
	var failed error
	used := make(map[uint32]bool, len(f.doors))
	for _, d := range f.doors {
		used[d.tag] = true
	}
	for index, dev := range want {
		if _, ok := f.doors[index]; ok {
			continue
		}
		// A bridge has at most 1,023 ports, so there is a free tag. They go
		// round, so that no packet in flight has one that was just reused.
		for used[f.nextTag] {
			f.nextTag = max(firstDoorTag, (f.nextTag+1)%maxDoors)
		}
		d := door{kind: dev.kind, tag: f.nextTag}
		if err := f.open(index, d); err != nil {
			if !tc.IsGone(err) {
				failed = fmt.Errorf("attaching to %s: %w", dev.name, err)
			}
			failed = errors.Join(failed, f.forget(index, d), f.idle(index))
			continue
		}
		f.doors[index], used[d.tag] = d, true
		f.nextTag = max(firstDoorTag, (f.nextTag+1)%maxDoors)
	}
	return failed
}

func (f *FastPath) open(index int, d door) error {
	name := [...]string{kindPod: "pod", kindTunnel: "tun", kindUplink: "link"}[d.kind]
	if err := tc.Attach(index, f.program(name+"_in"), f.program(name+"_out")); err != nil {
		return err
	}
	if err := f.programs.Maps["doors"].Put(d.tag, doorEntry{Ifindex: uint32(index), Kind: d.kind}); err != nil {
		return err
	}
	return f.programs.Maps["tags"].Put(uint32(index), d.tag)
}

func (f *FastPath) program(name string) tc.Program {
	return tc.Program{FD: f.programs.Programs[programPrefix+name].FD(), Name: programPrefix + name}
}

// idle makes our filters on a device do nothing. They stay, and mark the qdisc
// as ours: deleting and adding it stops the device for a moment, and a restart
// must lose no packet.
func (f *FastPath) idle(index int) error { return ourFilters.Replace(index, f.program("idle")) }
