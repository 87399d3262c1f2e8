// Package state holds the file operations that plugin and daemon share.
//
// It calls the kernel directly: package os would register every file with the
// poller, which triples the system calls of an ADD.
package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Dir is the run directory. It does not survive a reboot.
const Dir = "/run/k3snet"

// maxFile bounds what Read takes in.
const maxFile = 8 << 20

// lockTimeout bounds the wait for a lock, so that one stopped process cannot
// hang the daemon's loop or every pod's start.
const lockTimeout = 20 * time.Second

// ErrBusy means that a lock was not free in time.
var ErrBusy = errors.New("held by another process")

// Open opens a file and returns its descriptor.
func Open(path string, flags int) (int, error) {
	for {
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o600)
		if err == nil {
			return fd, nil
		}
		if !errors.Is(err, unix.EINTR) {
			return -1, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// Close closes a descriptor whose close cannot lose data.
func Close(fd int) { _ = unix.Close(fd) }

// Read returns the content of a regular or sysctl file.
func Read(path string) ([]byte, error) {
	fd, err := Open(path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil, err
	}
	defer Close(fd)
	buf := make([]byte, 1024)
	for used := 0; ; {
		n, err := unix.Read(fd, buf[used:])
		if err != nil {
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		}
		if used += n; used < len(buf) {
			return buf[:used], nil
		}
		if used >= maxFile {
			return nil, &fs.PathError{Op: "read", Path: path, Err: unix.EFBIG}
		}
		buf = append(buf, make([]byte, len(buf))...)
	}
}

// Put opens path for writing, with further flags, and writes data in place.
func Put(path string, flags int, data []byte) error {
	fd, err := Open(path, unix.O_WRONLY|flags)
	if err != nil {
		return err
	}
	n, err := unix.Write(fd, data)
	if err == nil && n < len(data) {
		err = unix.ENOSPC
	}
	if closeErr := unix.Close(fd); err == nil {
		err = closeErr
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

var tempCount atomic.Uint32

// Write replaces a file atomically, and makes its directory if need be.
func Write(path string, data []byte) error {
	dir, name := filepath.Split(path)
	// The clock tells processes apart; IDs repeat across PID namespaces.
	temp := dir + "." + name + "." + strconv.FormatInt(time.Now().UnixNano()+int64(tempCount.Add(1)), 36)
	err := withDir(dir, func() error { return Put(temp, unix.O_CREAT|unix.O_EXCL, data) })
	if err == nil {
		if err = unix.Rename(temp, path); err != nil {
			err = &fs.PathError{Op: "replace", Path: path, Err: err}
		}
	}
	if err != nil {
		_ = unix.Unlink(temp)
	}
	return err
}

func withDir(dir string, create func() error) error {
	err := create()
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return create()
}

// Remove deletes a file, if there is one.
func Remove(path string) error {
	if err := unix.Unlink(path); err != nil && !Missing(err) {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

// Missing reports whether err says that a path leads nowhere.
func Missing(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENAMETOOLONG)
}

// Exists reports whether path exists.
func Exists(path string) bool { return unix.Access(path, unix.F_OK) == nil }

// Names lists a directory in no order. A missing one is empty. Temporary files
// are left out, and deleted once it is clear that their writer was killed.
func Names(dir string) ([]string, error) {
	fd, err := Open(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if Missing(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer Close(fd)
	var all []string
	buf := make([]byte, 16<<10)
	for {
		n, err := unix.ReadDirent(fd, buf)
		if Missing(err) || err == nil && n == 0 {
			break
		} else if err != nil {
			return nil, &fs.PathError{Op: "list", Path: dir, Err: err}
		}
		_, _, all = unix.ParseDirent(buf[:n], -1, all)
	}
	names := all[:0]
	for _, name := range all {
		if name[0] != '.' {
			names = append(names, name)
		} else if path := filepath.Join(dir, name); filepath.Dir(dir) == Dir && olderThan(path, time.Minute) {
			_ = unix.Unlink(path)
		}
	}
	return names, nil
}

// olderThan reports whether path exists and was last written more than age ago.
func olderThan(path string, age time.Duration) bool {
	info, err := os.Lstat(path)
	return err == nil && time.Since(info.ModTime()).Abs() > age
}

// Lock takes the exclusive flock on path, which it makes if need be.
func Lock(path string) (unlock func(), err error) {
	for {
		var fd int
		err := withDir(filepath.Dir(path), func() (err error) {
			fd, err = Open(path, unix.O_RDONLY|unix.O_CREAT)
			return err
		})
		if err != nil {
			return nil, err
		}
		if err := wait(fd); err != nil {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		// A lock on a file that was deleted meanwhile excludes nobody.
		var st unix.Stat_t
		if unix.Fstat(fd, &st) != nil || st.Nlink > 0 {
			return func() { Close(fd) }, nil
		}
		Close(fd)
	}
}

// wait locks fd, or closes it.
func wait(fd int) error {
	if unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) == nil {
		return nil
	}
	done := make(chan error, 1)
	go func() {
		err := error(unix.EINTR)
		for errors.Is(err, unix.EINTR) {
			err = unix.Flock(fd, unix.LOCK_EX)
		}
		done <- err
	}()
	timer := time.NewTimer(lockTimeout)
	defer timer.Stop()
	select {
	case err := <-done:
		if err != nil {
			Close(fd)
		}
		return err
	case <-timer.C:
		go func() { <-done; Close(fd) }()
		return ErrBusy
	}
}

// Hold marks an existing file as in use until release is called or the process
// ends. It never waits.
func Hold(path string) (release func()) {
	fd, err := Open(path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return func() {}
	}
	_ = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB)
	return func() { Close(fd) }
}

// Held reports whether someone holds the file.
func Held(path string) bool {
	fd, err := Open(path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return false
	}
	defer Close(fd)
	return errors.Is(unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
}
