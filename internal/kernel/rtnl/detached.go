package rtnl

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// maxInherited bounds the descriptors that a child closes one by one, on
// kernels older than 5.9.
const maxInherited = 1024

// DeleteLinkDetached deletes a link and returns as soon as it is gone.
//
// The kernel unlinks a device in a millisecond, and then keeps the caller for
// 40 more while it frees it; not even an exit cuts that short. So a child
// process sends the request, and this one returns at the kernel's echo, or at
// the acknowledgement where the kernel is too old to echo.
//
// The child also keeps the descriptor slow open, unless it is negative, until
// done is called: the last close of a netfilter socket has a wait of its own.
// The child is never waited for, so this is for short-lived processes only.
func (c *Conn) DeleteLinkDetached(l Link, slow int) (done func(), err error) {
	done = func() {}
	shared, err := Dial()
	if err != nil {
		return done, err
	}
	defer shared.Close()
	message := request(unix.RTM_DELLINK, netlink.Acknowledge|netlink.Echo, linkHeader(l.Index, 0, 0))
	message.Header.Length = unix.NLMSG_HDRLEN + unix.SizeofIfInfomsg
	encoded, err := message.MarshalBinary()
	if err != nil {
		return done, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return done, c.DeleteLink(l)
	}
	done = func() { _ = unix.Close(pair[0]) }
	var answered bool
	_ = kernel.WithDescriptor(shared.socket, func(socket int) error {
		started := startChild(socket, encoded, pair[1], slow)
		_ = unix.Close(pair[1])
		answered = started && awaitAnswer(socket, pair[0])
		return nil
	})
	if !answered {
		return done, c.DeleteLink(l)
	}
	m, err := shared.reply()
	return done, deleteError(l, cmp.Or(err, refusal(m)))
}

// awaitAnswer reports false if child becomes readable first, which means that it died.
func awaitAnswer(socket, child int) bool {
	events := []unix.PollFd{{Fd: int32(socket), Events: unix.POLLIN}, {Fd: int32(child), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(events, -1); !errors.Is(err, unix.EINTR) {
			return events[0].Revents&unix.POLLIN != 0
		}
	}
}

// startChild forks a child that writes request to socket, waits for the end of
// parent, and exits. It has no other descriptors than those and slow.
func startChild(socket int, request []byte, parent, slow int) bool {
	keep := []int{socket, parent}
	if slow >= 0 {
		keep = append(keep, slow)
	}
	slices.Sort(keep)
	var gaps [][2]uintptr
	next := uintptr(0)
	for _, fd := range keep {
		if uintptr(fd) > next {
			gaps = append(gaps, [2]uintptr{next, uintptr(fd) - 1})
		}
		next = uintptr(fd) + 1
	}
	gaps = append(gaps, [2]uintptr{next, 1<<31 - 1})

	// No signal handler may run in the child, so it starts with all blocked.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, old unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old) != nil {
		return false
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil) }()
	return fork(uintptr(socket), request, uintptr(parent), gaps)
}

// fork spares the child an exec and the start of a second Go runtime, which
// would be a third of a DEL. The child has one thread and no working runtime,
// so, like the child in package syscall, it must not allocate, grow its stack
// or be preempted: it makes raw system calls and nothing else.
//
//go:nosplit
//go:norace
//go:noinline
func fork(socket uintptr, request []byte, parent uintptr, gaps [][2]uintptr) bool {
	pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if errno != 0 || pid != 0 {
		return errno == 0
	}
	for _, gap := range gaps {
		if _, _, errno := syscall.RawSyscall6(unix.SYS_CLOSE_RANGE, gap[0], gap[1], 0, 0, 0, 0); errno != 0 {
			for fd := gap[0]; fd <= gap[1] && fd < maxInherited; fd++ {
				_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, fd, 0, 0, 0, 0, 0)
			}
		}
	}
	buf := unsafe.Pointer(unsafe.SliceData(request))
	if _, _, errno := syscall.RawSyscall6(unix.SYS_WRITE, socket, uintptr(buf), uintptr(len(request)), 0, 0, 0); errno == 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_READ, parent, uintptr(buf), 1, 0, 0, 0)
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
	}
}
