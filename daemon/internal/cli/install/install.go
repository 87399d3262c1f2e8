// Package install places the CNI plugin on a node, and takes it away.
package install

import (
	"bytes"
	"debug/buildinfo"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	pluginName = "k3snet"
	// containerd calls a plugin of this name for every pod, whatever the
	// conflist says.
	loopbackName = "loopback"
	// One fixed name, so that killed installers cannot pile up copies.
	pendingName = ".k3snet.new"

	pluginPackage = "k3snet.io/k3snet/plugins/k3snet"
)

// Plugin copies the plugin at source into binDir, and also to `loopback`
// unless the host has its own. It returns the files that it wrote, or would.
// Each appears by rename: a running ADD keeps the old program, and none ever
// starts half of one.
func Plugin(source, binDir string, dryRun bool) ([]string, error) {
	program, err := os.ReadFile(source)
	if err != nil {
		return nil, fmt.Errorf("read the plugin, which belongs beside k3snet-daemon: %w", err)
	}
	if !isPlugin(bytes.NewReader(program)) {
		return nil, fmt.Errorf("%s is not k3snet's CNI plugin", source)
	}
	var stale []string
	for _, name := range []string{pluginName, loopbackName} {
		file := filepath.Join(binDir, name)
		if foreign := name == loopbackName && exists(file) && !isOurs(file); !foreign && !holds(file, program) {
			stale = append(stale, file)
		}
	}
	if dryRun || stale == nil {
		return stale, nil
	}
	if err := os.MkdirAll(binDir, 0o755); err != nil {
		return nil, err
	}
	dir, err := os.Open(binDir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, fmt.Errorf("lock %s: %w", binDir, err)
	}
	for i, file := range stale {
		if err := replace(file, program); err != nil {
			return stale[:i], fmt.Errorf("install %s: %w", file, err)
		}
	}
	return stale, dir.Sync()
}

// Remove deletes the plugin from binDir, and `loopback` if it is a copy of any
// version of it. It returns the files that it deleted, or would delete.
func Remove(binDir string, dryRun bool) ([]string, error) {
	var removed []string
	for _, name := range []string{pluginName, loopbackName, pendingName} {
		file := filepath.Join(binDir, name)
		if !exists(file) || name == loopbackName && !isOurs(file) {
			continue
		}
		if !dryRun {
			if err := os.Remove(file); err != nil {
				return removed, err
			}
		}
		removed = append(removed, file)
	}
	return removed, nil
}

func replace(file string, program []byte) error {
	pending := filepath.Join(filepath.Dir(file), pendingName)
	_ = os.Remove(pending)
	f, err := os.OpenFile(pending, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(program)
	// Closed before the rename: a file that is open for writing cannot be run.
	if err = errors.Join(err, f.Chmod(0o755), f.Sync(), f.Close()); err == nil {
		err = os.Rename(pending, file)
	}
	if err != nil {
		_ = os.Remove(pending)
	}
	return err
}

// exists does not follow links: k3s links each plugin to a file that a
// container cannot see.
func exists(file string) bool {
	_, err := os.Lstat(file)
	return !errors.Is(err, fs.ErrNotExist)
}

func holds(file string, program []byte) bool {
	info, err := os.Lstat(file)
	if err != nil || info.Mode() != 0o755 || info.Size() != int64(len(program)) {
		return false
	}
	data, err := os.ReadFile(file)
	return err == nil && bytes.Equal(data, program)
}

func isOurs(file string) bool {
	if info, err := os.Lstat(file); err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := os.Open(file)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	return isPlugin(f)
}

// isPlugin goes by the package that Go records in every executable, which
// needs no saved state and holds across versions.
func isPlugin(program io.ReaderAt) bool {
	info, err := buildinfo.Read(program)
	return err == nil && info.Path == pluginPackage
}
