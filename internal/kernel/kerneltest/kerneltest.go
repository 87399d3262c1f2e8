// Package kerneltest gives a test a kernel network stack of its own.
package kerneltest

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Isolate moves the test's goroutine into a new network namespace, which ends with
// it. Its sockets and commands are in there too; other goroutines and subtests are not.
func Isolate(t testing.TB) {
	t.Helper()
	// The thread is never unlocked, so the runtime discards it.
	runtime.LockOSThread()
	err := unix.Unshare(unix.CLONE_NEWNET)
	switch {
	case err == nil:
	case os.Getenv("CI") == "true":
		t.Fatalf("cannot make a network namespace: %v", err)
	default:
		t.Skipf("needs root, to make a network namespace: %v", err)
	}
}

// Sh runs a shell script, and returns its output with runs of space made single.
func Sh(t testing.TB, format string, args ...any) string {
	t.Helper()
	script := fmt.Sprintf(format, args...)
	out, err := exec.Command("sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; "+script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
