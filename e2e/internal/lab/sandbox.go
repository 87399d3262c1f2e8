package lab

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	stageVar = "K3SNET_LAB_STAGE"
	// scratch is a tmpfs of the sandbox's own. It has the same path on every node.
	scratch = "/dev/shm"
)

// errNoSandbox says why no lab can be made. It is nil inside the sandbox.
var errNoSandbox = errors.New("the program did not start through lab.Main")

// The main thread stands for the process in /proc/self, so it must never be
// the one that enters a namespace.
func init() { runtime.LockOSThread() }

// Main calls run, usually testing.M.Run, in a copy of this program that has
// its own network, mount and PID namespace, and exits with its result. However
// the program ends, the kernel removes all that it made. Without the right to
// make namespaces run is called in place, and New skips.
func Main(run func() int) {
	switch os.Getenv(stageVar) {
	case "init":
		os.Exit(runInit())
	case "work":
		errNoSandbox = nil
		// Go probes once for IPv6. Let that be here, not in a pod whose lo is down.
		if ln, err := net.Listen("tcp", ":0"); err == nil {
			_ = ln.Close()
		}
	default:
		code, err := enterSandbox()
		if err == nil {
			os.Exit(code)
		}
		errNoSandbox = fmt.Errorf("needs root, to make namespaces (%w)", err)
	}
	code := run()
	reportLeftOut()
	os.Exit(code)
}

func self(stage string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), stageVar+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

func enterSandbox() (int, error) {
	path := []string{os.Getenv("PATH"), "/usr/sbin", "/sbin", filepath.Join(Root(), ".tools", "bin")}
	if err := os.Setenv("PATH", strings.Join(path, ":")); err != nil {
		return 0, err
	}
	if os.Geteuid() == 0 && os.Getenv(binVar) == "" {
		// The sandbox has no network, so fetch what Binary will compile. A
		// failure shows there.
		list := exec.Command("go", "list", "-e", "-deps", "./plugins/...", "./daemon/...")
		list.Dir = Root()
		_ = list.Run()
	}
	cmd := self("init")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS,
		Pdeathsig:  unix.SIGKILL,
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	relaySignals(cmd.Process.Pid)
	_ = cmd.Wait()
	return exitCode(cmd.ProcessState.Sys().(syscall.WaitStatus)), nil
}

// runInit is process 1. It only reaps: in the working process that would race
// with os/exec.
func runInit() int {
	cmd := self("work")
	err := furnishSandbox()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab: cannot set up the sandbox:", err)
		return 1
	}
	relaySignals(cmd.Process.Pid)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if pid == cmd.Process.Pid {
			return exitCode(status)
		}
		if errors.Is(err, unix.ECHILD) {
			return 1
		}
	}
}

func furnishSandbox() error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	for _, m := range [][2]string{{"proc", "/proc"}, {"tmpfs", "/run"}, {"tmpfs", scratch}} {
		if err := mount(m[0], m[1], m[0], 0, ""); err != nil {
			return err
		}
	}
	return linkUp("lo")
}

func relaySignals(pid int) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	go func() {
		for s := range signals {
			_ = unix.Kill(pid, s.(syscall.Signal))
		}
	}()
}

func exitCode(s syscall.WaitStatus) int {
	if s.Signaled() {
		return 128 + int(s.Signal())
	}
	return s.ExitStatus()
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func linkUp(name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return netlink.LinkSetUp(link)
}

// onThread runs f on a thread that ends with it, so f may change the thread's
// namespaces and capabilities. Processes that f starts inherit them.
func onThread(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		err := errors.New("the function did not return")
		defer func() { done <- err }()
		err = f()
	}()
	return <-done
}
