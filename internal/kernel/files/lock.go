package files

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// lockTimeout bounds the wait for a lock, so that one stopped process cannot
// hang every pod's start.
const lockTimeout = 20 * time.Second

// ErrBusy means that a lock was not free in time.
var ErrBusy = errors.New("held by another process")

// Locked is an exclusive flock.
type Locked struct {
	file *os.File
}

// Unlock releases the lock.
func (l *Locked) Unlock() { _ = l.file.Close() }

// Current reports whether the path still names the locked file. A lock on a file
// that was deleted or replaced excludes nobody.
func (l *Locked) Current() bool {
	locked, lockedErr := l.file.Stat()
	named, namedErr := os.Stat(l.file.Name())
	return lockedErr == nil && namedErr == nil && os.SameFile(locked, named)
}

// Lock takes the exclusive flock on a directory, or on a file, which it makes if
// need be. It waits until ctx ends, or fails with ErrBusy after 20 seconds.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	locked, err := lock(path, func(f *os.File) error { return wait(ctx, f) })
	if err != nil {
		return nil, err
	}
	return locked.Unlock, nil
}

// TryLock is Lock without the wait.
func TryLock(path string) (*Locked, error) {
	return lock(path, func(*os.File) error { return ErrBusy })
}

func lock(path string, whenBusy func(*os.File) error) (*Locked, error) {
	for {
		f, err := open(path, os.O_RDONLY)
		if Missing(err) {
			f, err = withDirectory(path, func() (*os.File, error) { return open(path, os.O_RDONLY|os.O_CREATE) })
		}
		if err != nil {
			return nil, err
		}
		locked := &Locked{f}
		err = flock(f, unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = whenBusy(f)
		}
		if err == nil && locked.Current() {
			return locked, nil
		}
		locked.Unlock()
		if err != nil {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
	}
}

// waiting has a channel of capacity one for each path. Nothing can call off a
// flock, so each wait that was given up would otherwise keep a thread.
var waiting sync.Map

// wait locks f. If it gives up, the caller closes f, and the lock is released as
// soon as it is granted.
func wait(ctx context.Context, f *os.File) error {
	ctx, cancel := context.WithTimeoutCause(ctx, lockTimeout, ErrBusy)
	defer cancel()
	entry, _ := waiting.LoadOrStore(f.Name(), make(chan struct{}, 1))
	turn := entry.(chan struct{})
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	// The call gets a descriptor of its own, since it may outlive f.
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		<-turn
		return err
	}
	done := make(chan error, 1)
	go func() {
		duplicate := os.NewFile(uintptr(fd), f.Name())
		err := flock(duplicate, unix.LOCK_EX)
		_ = duplicate.Close()
		<-turn
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func flock(f *os.File, how int) error {
	for {
		if err := unix.Flock(int(f.Fd()), how); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// Hold marks an existing file as in use until release is called or the process
// ends. It never waits.
func Hold(path string) (release func()) {
	f, err := open(path, os.O_RDONLY)
	if err != nil {
		return func() {}
	}
	_ = flock(f, unix.LOCK_SH|unix.LOCK_NB)
	return func() { _ = f.Close() }
}

// Held reports whether someone holds or has locked the file.
func Held(path string) bool {
	f, err := open(path, os.O_RDONLY)
	if err != nil {
		return false
	}
	defer f.Close()
	return errors.Is(flock(f, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
}
