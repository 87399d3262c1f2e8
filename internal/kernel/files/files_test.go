package files

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestRead(t *testing.T) {
	t.Chdir(t.TempDir())
	kerneltest.Sh(t, "printf 12345 >five; printf 123456 >six; ln -s five link; mkfifo fifo; mkdir dir; truncate -s 1T sparse")
	for path, want := range map[string]error{
		"five": nil, "link": nil, "none": fs.ErrNotExist,
		"six": ErrTooLarge, "sparse": ErrTooLarge, "/proc/self/status": ErrTooLarge,
		"fifo": ErrNotRegular, "dir": ErrNotRegular, "/dev/zero": ErrNotRegular,
	} {
		if data, err := Read(path, 5); !errors.Is(err, want) || (string(data) == "12345") != (want == nil) {
			t.Errorf("%s: got %q, %v; want %v", path, data, err, want)
		}
	}
}

func TestWriteReplacesTheFile(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	for name, write := range map[string]func(string, []byte, fs.FileMode) error{"Write": Write, "WriteDurably": WriteDurably} {
		t.Chdir(t.TempDir())
		kerneltest.Must(t, write("a/b/file", []byte("old "), 0o600))
		kerneltest.Must(t, os.Link("a/b/file", "reader"))
		kerneltest.Must(t, write("a/b/file", []byte("new "), 0o644))
		if err := write("a/b", nil, 0o600); err == nil {
			t.Errorf("%s replaced a directory", name)
		}
		if got := kerneltest.Sh(t, "cat reader a/b/file; stat -c %%a a/b/file; find a -type f"); got != "old new 644 a/b/file" {
			t.Errorf("%s left %s", name, got)
		}
	}
}

func TestEnsure(t *testing.T) {
	t.Chdir(t.TempDir())
	kerneltest.Sh(t, "printf data >same; printf data2 >longer; printf dat >shorter; mkfifo fifo")
	for _, path := range []string{"same", "longer", "shorter", "fifo", "new"} {
		changed, err := Ensure(path, []byte("data"), 0o644)
		if data, _ := Read(path, MaxState); err != nil || changed != (path != "same") || string(data) != "data" {
			t.Errorf("%s: changed %v, to %q: %v", path, changed, data, err)
		}
	}
}

func TestNamesAndItems(t *testing.T) {
	t.Chdir(t.TempDir())
	kerneltest.Sh(t, "mkdir dir; touch file dir/a dir/.hidden; ln -s nowhere dangling")
	for dir, want := range map[string][]string{"dir": {"a"}, "none": nil, "file": nil} {
		if names, err := Names(dir); err != nil || !slices.Equal(names, want) {
			t.Errorf("%s: got %v, %v", dir, names, err)
		}
	}
	items := Items("dir", "none", "file", "dangling")
	kerneltest.Must(t, errors.Join(kernel.Remove(items), kernel.Remove(items), Remove("file")))
	names, left := kernel.Names(items), kerneltest.Sh(t, "ls -A")
	if !slices.Equal(names, []string{"dir", "file", "dangling"}) || left != "" {
		t.Errorf("removed %v, and left %q", names, left)
	}
}

func TestTryLockKnowsItsFile(t *testing.T) {
	path := t.TempDir() + "/run/lock"
	first, err := TryLock(path)
	kerneltest.Must(t, err)
	defer first.Unlock()
	if _, err := TryLock(path); !errors.Is(err, ErrBusy) || !first.Current() {
		t.Fatalf("a second lock gave %v", err)
	}
	kerneltest.Must(t, os.Remove(path))
	second, err := TryLock(path)
	kerneltest.Must(t, err)
	defer second.Unlock()
	if first.Current() || !second.Current() {
		t.Error("only the lock on the new file is current")
	}
}

func TestLockEndsWithItsContext(t *testing.T) {
	dir := t.TempDir()
	unlock, err := Lock(t.Context(), dir)
	kerneltest.Must(t, err)
	before := runtime.NumGoroutine()
	for range 20 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		_, err := Lock(ctx, dir)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
	}
	if more := runtime.NumGoroutine() - before; more > 5 {
		t.Errorf("the waits that were given up left %d goroutines", more)
	}
	unlock()
	// The abandoned wait gets the lock first, and must let go.
	unlock, err = Lock(t.Context(), dir)
	kerneltest.Must(t, err)
	unlock()
}

func TestLockFollowsAReplacedFile(t *testing.T) {
	path := t.TempDir() + "/lock"
	old, err := TryLock(path)
	kerneltest.Must(t, err)
	locked, err := lock(path, func(f *os.File) error {
		kerneltest.Must(t, os.Remove(path))
		old.Unlock()
		return wait(t.Context(), f)
	})
	kerneltest.Must(t, err)
	defer locked.Unlock()
	if !Held(path) {
		t.Error("the lock is on the deleted file")
	}
}

func TestHold(t *testing.T) {
	path := t.TempDir() + "/record"
	Hold(path)()
	kerneltest.Must(t, unix.Mkfifo(path, 0o600))
	before := Held(path)
	release := Hold(path)
	during := Held(path)
	release()
	if after := Held(path); before || !during || after {
		t.Errorf("held before %v, during %v, after %v", before, during, after)
	}
}
