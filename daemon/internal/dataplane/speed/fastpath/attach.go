package fastpath

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/layout"
)

// The programs must outlive a daemon that is killed, and there are two ways to attach them so.
//
// Filters need a clsact qdisc. While one is added or deleted, the kernel drops all that the device
// sends. tcx loses nothing, but each change waits for a grace period, as does deleting the device.
//
// So a device that has the qdisc gets filters, and the plugin gives it to new pods before they start.
// Any other gets tcx. Only a kernel without tcx has a qdisc added to a device that is in use.

// programPrefix starts the name of each program and of its filter.
const programPrefix = "k3snet_"

const ourFilters = tc.Programs(programPrefix)

// podsAtClose bounds the time that a stop spends on pods with tcx.
const podsAtClose = 300 * time.Millisecond

func (f *FastPath) program(name string) tc.Program {
	return tc.Program{FD: f.programs.Programs[programPrefix+name].FD(), Name: programPrefix + name}
}

func (f *FastPath) takesTCX(dev device) bool { return f.tcx != nil && !dev.clsact }

func (f *FastPath) attach(index int, d door) error {
	name := [...]string{kindPod: "pod", kindTunnel: "tun", kindUplink: "link"}[d.kind]
	in, out := f.program(name+"_in"), f.program(name+"_out")
	if !d.tcx {
		return tc.Attach(index, in, out)
	}
	// An earlier daemon's programs would take our orders, if their record is lost.
	if tc.AnyTCX(index) {
		if err := dismiss([]int{index}); err != nil {
			return err
		}
	}
	return tc.AttachTCX(index, in, out)
}

// isAttached reports whether a door still has the programs, and nobody's come after them.
func (f *FastPath) isAttached(index int, d door, dev device) bool {
	if d.tcx {
		return f.tcx.RunLast(index)
	}
	return dev.filters == 2
}

func (f *FastPath) detach(index int, d door) error {
	if d.tcx {
		return f.tcx.Remove(index)
	}
	return f.idle(index)
}

// idle makes our filters on a device do nothing. They stay, and mark the qdisc as ours.
func (f *FastPath) idle(index int) error { return ourFilters.Replace(index, f.program("idle")) }

// detachAtClose takes the tcx programs off while there is the right to: a daemon
// without the fast path may lack it. Those that stay on pods go with them.
func (f *FastPath) detachAtClose() error {
	var errs []error
	late, left := time.Now().Add(podsAtClose), false
	for index, d := range f.doors {
		if d.tcx && d.kind == kindPod && time.Now().After(late) {
			left = true
		} else if d.tcx {
			errs = append(errs, f.tcx.Remove(index))
		}
	}
	if err := errors.Join(errs...); err != nil || left {
		return err
	}
	return files.Remove(recordPath)
}

// recordPath has what the kernel tells only to SYS_ADMIN: which tcx programs are ours.
const recordPath = layout.RunDir + "/fast-path-tcx.json"

type record struct {
	Programs tc.ProgramIDs `json:"programs"`
	Devices  []int         `json:"devices"`
}

// idsOf returns nil on a kernel without tcx.
func idsOf(programs *ebpf.Collection) (ids tc.ProgramIDs, _ error) {
	if !tc.HasTCX() {
		return nil, nil
	}
	for name, p := range programs.Programs {
		info, err := p.Info()
		if err != nil {
			return nil, fmt.Errorf("reading the ID of %s: %w", name, err)
		}
		id, _ := info.ID()
		ids = append(ids, uint32(id))
	}
	return ids, nil
}

// keepRecord lists the devices that have tcx or are about to.
func (f *FastPath) keepRecord(want map[int]device) error {
	r := record{Programs: f.tcx}
	for index, dev := range want {
		if f.doors[index].tcx || f.takesTCX(dev) {
			r.Devices = append(r.Devices, index)
		}
	}
	if len(r.Devices) == 0 {
		return files.Remove(recordPath)
	}
	slices.Sort(r.Devices)
	data, err := json.Marshal(r)
	if err == nil {
		_, err = files.Ensure(recordPath, data, 0o600)
	}
	return err
}

// filtered lists the devices that have filters of ours.
func filtered() (indexes []int, _ error) {
	controls, err := ourFilters.Controls()
	for index, c := range controls {
		if c.Ours > 0 {
			indexes = append(indexes, index)
		}
	}
	return indexes, err
}

// retire ends all that an earlier daemon has left running, and calls takeOff for each device with its filters.
func retire(ctx context.Context, takeOff func(index int) error) error {
	var r record
	files.ReadJSON(recordPath, &r)
	indexes, err := filtered()
	if err = errors.Join(err, dismiss(slices.Concat(indexes, r.Devices))); err != nil {
		return err
	}
	for _, index := range indexes {
		err = errors.Join(err, takeOff(index))
	}
	// Under seccomp, a daemon without the capability BPF has to leave them. They do nothing any more.
	if len(r.Devices) > 0 && tc.HasTCX() {
		for _, index := range r.Devices {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			err = errors.Join(err, r.Programs.Remove(index))
		}
	}
	if err != nil {
		return err
	}
	return errors.Join(files.Remove(recordPath), restoreSysctls())
}
