package fastpath

import (
	"context"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"k3snet.io/k3snet/internal/kernel/tc"
)

// A door is a device that has the programs. Flows enter and leave the fast path
// through doors, and a packet's tag says by which one it came.
type door struct {
	kind kind
	tag  uint32
	tcx  bool
}

// A device is one that should have the programs.
type device struct {
	kind kind
	name string
	// filters counts those of ours that it has.
	filters int
	clsact  bool
}

// closeDoors takes the programs off every device but those in keep.
func (f *FastPath) closeDoors(keep map[int]device) error {
	var errs []error
	closing := map[int]door{}
	for index, d := range f.doors {
		if kept := keep[index]; kept.kind != d.kind || !f.isAttached(index, d, kept) {
			closing[index] = d
			delete(f.doors, index)
			errs = append(errs, f.forget(index, d))
		}
	}
	if len(closing) == 0 {
		return nil
	}
	errs = append(errs, f.EndPermits(), f.sweepBy(orderBegin, f.doors, closing))
	for index, d := range closing {
		errs = append(errs, f.detach(index, d))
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
func (f *FastPath) openDoors(ctx context.Context, want map[int]device) error {
	if err := f.keepRecord(want); err != nil {
		return err
	}
	var failed error
	used := make(map[uint32]bool, len(f.doors))
	for _, d := range f.doors {
		used[d.tag] = true
	}
	for index, dev := range want {
		if _, ok := f.doors[index]; ok || ctx.Err() != nil {
			continue
		}
		// A bridge has at most 1,023 ports, so there is a free tag. They go
		// round, so that no packet in flight has one that was just reused.
		for used[f.nextTag] {
			f.nextTag = max(firstDoorTag, (f.nextTag+1)%maxDoors)
		}
		d := door{kind: dev.kind, tag: f.nextTag, tcx: f.takesTCX(dev)}
		if err := f.open(index, d); err != nil {
			if !tc.IsGone(err) {
				failed = fmt.Errorf("attaching to %s: %w", dev.name, err)
			}
			failed = errors.Join(failed, f.forget(index, d), f.detach(index, d))
			continue
		}
		f.doors[index], used[d.tag] = d, true
		f.nextTag = max(firstDoorTag, (f.nextTag+1)%maxDoors)
	}
	return failed
}

func (f *FastPath) open(index int, d door) error {
	if err := f.attach(index, d); err != nil {
		return err
	}
	if err := f.programs.Maps["doors"].Put(d.tag, doorEntry{Ifindex: uint32(index), Kind: d.kind}); err != nil {
		return err
	}
	return f.programs.Maps["tags"].Put(uint32(index), d.tag)
}
