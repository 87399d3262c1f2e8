package fastpath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"k3snet.io/k3snet/internal/kernel/tc"
)

// programPrefix starts the name of each program and of its clsact filter.
const programPrefix = "k3snet_"

// An openDoor is a device that has the programs. Flows enter and leave the fast
// path through doors, and a packet's tag says by which one it came.
type openDoor struct {
	kind kind
	tag  uint32
	// links end with this process, and the programs with them. Under clsact
	// there are none.
	links []link.Link
}

// A device is one that should have the programs.
type device struct {
	kind kind
	name string
	// filters counts the clsact filters of ours that it has.
	filters int
}

// closeDoors takes the programs off every device but those in keep. It first
// ends all permits, if a door closes or they are stale.
func (f *FastPath) closeDoors(keep map[int]device, stale bool) error {
	var errs []error
	closing := map[int]*openDoor{}
	for index, d := range f.doors {
		kept, ok := keep[index]
		attached := !f.clsact || kept.filters == 2
		if ok && kept.kind == d.kind && attached {
			continue
		}
		closing[index] = d
		delete(f.doors, index)
		errs = append(errs, f.forget(index, d))
	}
	if stale || len(closing) > 0 {
		errs = append(errs, f.endPermits())
	}
	for index, d := range closing {
		errs = append(errs, f.detach(index, d))
	}
	return errors.Join(errs...)
}

// forget stops new permits through a door.
func (f *FastPath) forget(index int, d *openDoor) error {
	err := f.programs.Maps["tags"].Delete(uint32(index))
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		err = nil
	}
	return errors.Join(err, f.programs.Maps["doors"].Put(d.tag, door{}))
}

// openDoors puts the programs on the devices that lack them.
func (f *FastPath) openDoors(want map[int]device) error {
	var failed error
	used := make(map[uint32]bool, len(f.doors))
	for _, d := range f.doors {
		used[d.tag] = true
	}
	for index, dev := range want {
		if f.doors[index] != nil {
			continue
		}
		// A bridge has at most 1,023 ports, so there is a free tag. They go
		// round, so that no packet in flight has one that was just reused.
		for used[f.nextTag] {
			f.nextTag = max(firstDoorTag, (f.nextTag+1)%maxDoors)
		}
		d := &openDoor{kind: dev.kind, tag: f.nextTag}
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

func (f *FastPath) open(index int, d *openDoor) error {
	name := programPrefix + [...]string{kindPod: "pod", kindTunnel: "tun", kindUplink: "link"}[d.kind]
	if err := f.attach(index, d, name+"_out", ebpf.AttachTCXEgress); err != nil {
		return err
	}
	if err := f.attach(index, d, name+"_in", ebpf.AttachTCXIngress); err != nil {
		return err
	}
	if err := f.programs.Maps["doors"].Put(d.tag, door{Ifindex: uint32(index), Kind: d.kind}); err != nil {
		return err
	}
	return f.programs.Maps["tags"].Put(uint32(index), d.tag)
}

func (f *FastPath) attach(index int, d *openDoor, name string, hook ebpf.AttachType) error {
	if !f.clsact {
		l, err := link.AttachTCX(link.TCXOptions{Interface: index, Program: f.programs.Programs[name], Attach: hook})
		if err == nil {
			d.links = append(d.links, l)
		}
		if !errors.Is(err, ebpf.ErrNotSupported) {
			return err
		}
		f.clsact = true
	}
	return tc.Attach(index, hook == ebpf.AttachTCXEgress, f.program(name))
}

func (f *FastPath) detach(index int, d *openDoor) error {
	if f.clsact {
		return f.idleFilters(index)
	}
	var errs []error
	for _, l := range d.links {
		errs = append(errs, l.Close())
	}
	return errors.Join(errs...)
}

const ourFilters = tc.Programs(programPrefix)

func (f *FastPath) program(name string) tc.Program {
	return tc.Program{FD: f.programs.Programs[name].FD(), Name: name}
}

// idleFilters makes our filters on a device do nothing. They stay, and mark the
// qdisc as ours: deleting and adding it stops the device for a moment, and a
// restart must lose no packet.
func (f *FastPath) idleFilters(index int) error {
	return ourFilters.Replace(index, f.program(programPrefix+"idle"))
}
