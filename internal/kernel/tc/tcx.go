package tc

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Since Linux 6.6 a device takes programs with no qdisc, and so without stopping: that is tcx. They are
// attached with no link, so that they outlive the process. No library detaches a program that it does not
// hold, and only SYS_ADMIN may get hold of another process's.

// maxTCX is the kernel's limit for one hook.
const maxTCX = 64

// attachment and query are the kernel's bpf_attr for those commands.
type attachment struct {
	index, program, hook, flags uint32
	_, relative                 uint32
	revision                    uint64
}

type query struct {
	index, hook, _, _ uint32
	ids               uint64
	count, _          uint32
	_                 [3]uint64
	revision          uint64
}

func bpf[T attachment | query](command uintptr, attr *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr)); errno != 0 {
		return errno
	}
	return nil
}

// listTCX returns the IDs of a hook's programs, in the order in which they run.
func listTCX(index int, hook uint32) (ids []uint32, revision uint64, err error) {
	ids = make([]uint32, maxTCX)
	var pinner runtime.Pinner
	pinner.Pin(&ids[0])
	defer pinner.Unpin()
	q := query{index: uint32(index), hook: hook, ids: uint64(uintptr(unsafe.Pointer(&ids[0]))), count: maxTCX}
	if err := bpf(unix.BPF_PROG_QUERY, &q); err != nil {
		return nil, 0, err
	}
	return ids[:q.count], q.revision, nil
}

// HasTCX reports whether the kernel has it, and lets this process use it.
func HasTCX() bool {
	const loopback = 1
	_, _, err := listTCX(loopback, unix.BPF_TCX_INGRESS)
	return err == nil
}

// AnyTCX reports whether some program runs on a device's egress.
func AnyTCX(index int) bool {
	ids, _, _ := listTCX(index, unix.BPF_TCX_EGRESS)
	return len(ids) > 0
}

// AttachTCX runs programs on a device's ingress and egress, after any others. Each
// waits for the kernel's next grace period, and so does removing it.
func AttachTCX(index int, ingress, egress Program) error {
	err := bpf(unix.BPF_PROG_ATTACH, &attachment{index: uint32(index), program: uint32(egress.FD), hook: unix.BPF_TCX_EGRESS})
	if err == nil {
		err = bpf(unix.BPF_PROG_ATTACH, &attachment{index: uint32(index), program: uint32(ingress.FD), hook: unix.BPF_TCX_INGRESS})
	}
	if err != nil {
		return fmt.Errorf("attaching a tcx program: %w", err)
	}
	return nil
}

// ProgramIDs stands for the tcx programs that have them.
type ProgramIDs []uint32

// RunLast reports whether one of ours is the last on both of a device's hooks.
func (ours ProgramIDs) RunLast(index int) bool {
	isLast := func(hook uint32) bool {
		ids, _, _ := listTCX(index, hook)
		return len(ids) > 0 && slices.Contains(ours, ids[len(ids)-1])
	}
	return isLast(unix.BPF_TCX_INGRESS) && isLast(unix.BPF_TCX_EGRESS)
}

// Remove takes our programs off a device.
func (ours ProgramIDs) Remove(index int) error {
	for _, hook := range []uint32{unix.BPF_TCX_INGRESS, unix.BPF_TCX_EGRESS} {
		if err := ours.remove(index, hook); err != nil && !IsGone(err) {
			return fmt.Errorf("removing a tcx program: %w", err)
		}
	}
	return nil
}

// remove names a program by its place. The revision has the kernel refuse that if another has taken it.
func (ours ProgramIDs) remove(index int, hook uint32) error {
	for range maxTCX {
		ids, revision, err := listTCX(index, hook)
		at := slices.IndexFunc(ids, func(id uint32) bool { return slices.Contains(ours, id) })
		if at < 0 {
			return err
		}
		place := attachment{index: uint32(index), hook: hook, flags: unix.BPF_F_BEFORE, revision: revision}
		if at > 0 {
			place.flags, place.relative = unix.BPF_F_AFTER|unix.BPF_F_ID, ids[at-1]
		}
		if err := bpf(unix.BPF_PROG_DETACH, &place); err != nil && !errors.Is(err, unix.ESTALE) {
			return err
		}
	}
	return unix.ESTALE
}
