package fastpath

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/underlay"
)

// programPrefix starts the name of each program and of its clsact filter.
const programPrefix = "k3snet_"

// filterPriority is late, so that filters added by others come first.
const filterPriority = 0xfff0

// An openDoor is a device that has the programs.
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

// closeDoors takes the programs off every device but those in keep. If there is
// one, or if stale, it ends all leases first.
func (f *FastPath) closeDoors(keep map[int]device, stale bool) error {
	var errs []error
	closing := map[int]*openDoor{}
	for index, d := range f.doors {
		if k, ok := keep[index]; ok && k.kind == d.kind && (!f.clsact || k.filters == 2) {
			continue
		}
		closing[index] = d
		delete(f.doors, index)
		errs = append(errs, f.forget(index, d))
	}
	if stale || len(closing) > 0 {
		errs = append(errs, f.endLeases())
	}
	for index, d := range closing {
		errs = append(errs, f.detach(index, d))
	}
	return errors.Join(errs...)
}

// forget stops new leases through a door.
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
			if !isGone(err) {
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
	if err := f.attach(index, d, name+"_out", ebpf.AttachTCXEgress, netlink.HANDLE_MIN_EGRESS); err != nil {
		return err
	}
	if err := f.attach(index, d, name+"_in", ebpf.AttachTCXIngress, netlink.HANDLE_MIN_INGRESS); err != nil {
		return err
	}
	if err := f.programs.Maps["doors"].Put(d.tag, door{Ifindex: uint32(index), Kind: d.kind}); err != nil {
		return err
	}
	return f.programs.Maps["tags"].Put(uint32(index), d.tag)
}

func (f *FastPath) attach(index int, d *openDoor, name string, hook ebpf.AttachType, parent uint32) error {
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
	if err := netlink.QdiscAdd(clsactOf(index)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding a clsact qdisc (module sch_ingress): %w", err)
	}
	return f.setFilter(index, parent, name)
}

func (f *FastPath) setFilter(index int, parent uint32, name string) error {
	err := netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: index, Parent: parent, Handle: 1, Priority: filterPriority, Protocol: unix.ETH_P_ALL,
		},
		Fd: f.programs.Programs[name].FD(), Name: name, DirectAction: true,
	})
	if err != nil {
		return fmt.Errorf("adding a filter (module cls_bpf): %w", err)
	}
	return nil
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

func clsactOf(index int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

func isGone(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT)
}

// filters is what a device's clsact qdisc holds.
type filters struct {
	ours                        []netlink.Filter
	foreignIngress, foreignExit bool
}

func listFilters(index int) (filters, error) {
	var found filters
	dev := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
	for parent, foreign := range map[uint32]*bool{
		netlink.HANDLE_MIN_INGRESS: &found.foreignIngress,
		netlink.HANDLE_MIN_EGRESS:  &found.foreignExit,
	} {
		list, err := underlay.Retry(func() ([]netlink.Filter, error) { return netlink.FilterList(dev, parent) })
		if err != nil {
			return found, fmt.Errorf("listing tc filters: %w", err)
		}
		for _, filter := range list {
			if bpf, ok := filter.(*netlink.BpfFilter); ok && strings.HasPrefix(bpf.Name, programPrefix) {
				found.ours = append(found.ours, filter)
			} else {
				*foreign = true
			}
		}
	}
	return found, nil
}

// idleFilters makes our filters on a device do nothing. They stay, and mark the
// qdisc as ours: deleting and adding it stops the device for a moment, and a
// restart must lose no packet.
func (f *FastPath) idleFilters(index int) error {
	found, err := listFilters(index)
	for _, filter := range found.ours {
		if failed := f.setFilter(index, filter.Attrs().Parent, programPrefix+"idle"); !isGone(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// removeFilters deletes our filters from a device, and a qdisc that held
// nothing else.
func removeFilters(index int) error {
	found, err := listFilters(index)
	if err != nil || len(found.ours) == 0 {
		return err
	}
	if found.foreignIngress || found.foreignExit {
		for _, filter := range found.ours {
			err = errors.Join(err, netlink.FilterDel(filter))
		}
	} else {
		err = netlink.QdiscDel(clsactOf(index))
	}
	if err != nil && !isGone(err) {
		return fmt.Errorf("removing the fast path's tc filters: %w", err)
	}
	return nil
}

// eachClsact calls do with the ifindex of each device that has a clsact qdisc.
func eachClsact(do func(index int) error) error {
	qdiscs, err := listQdiscs()
	if err != nil {
		return err
	}
	for _, q := range qdiscs {
		if q.Type() == "clsact" {
			err = errors.Join(err, do(q.Attrs().LinkIndex))
		}
	}
	return err
}
