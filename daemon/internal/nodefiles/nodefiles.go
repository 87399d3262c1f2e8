// Package nodefiles keeps the daemon's files on the node: its lock, the
// conflist and flannel's subnet.env.
package nodefiles

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// The daemon's fixed places.
const (
	RunDir   = "/run/k3snet"
	StateDir = "/var/lib/k3snet"
	Socket   = RunDir + "/daemon.sock"
	LockFile = RunDir + "/daemon.lock"
)

// ErrLocked means that a daemon is running.
var ErrLocked = errors.New("a k3snet daemon is running on this node")

// Lock claims the node until the returned file is closed.
func Lock() (*os.File, error) {
	err := os.MkdirAll(RunDir, 0o755)
	var f *os.File
	if err == nil {
		f, err = os.OpenFile(LockFile, os.O_CREATE|os.O_RDWR, 0o600)
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; run this as root", err)
	}
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, ErrLocked
		}
		return nil, fmt.Errorf("locking %s: %w", LockFile, err)
	}
	return f, nil
}

// Write makes path hold data, by rename, and reports whether it had to.
func Write(path string, data []byte) (bool, error) {
	if holds(path, data) {
		return false, nil
	}
	dir := filepath.Dir(path)
	err := os.MkdirAll(dir, 0o755)
	if err == nil {
		err = renameio.WriteFile(path, data, 0o644, renameio.WithTempDir(dir))
	}
	if err != nil {
		return false, fmt.Errorf("writing %s: %w", path, err)
	}
	return true, nil
}

func holds(path string, data []byte) bool {
	have, err := os.ReadFile(path)
	return err == nil && bytes.Equal(have, data)
}

// Remove deletes a file if it exists, and describes it.
func Remove(path string, dryRun bool) ([]string, error) {
	_, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if !dryRun {
		err = os.Remove(path)
	}
	return []string{"file " + path}, err
}
