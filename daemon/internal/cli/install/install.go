// Package install places the CNI plugin on a node, and takes it away.
package install

import (
	"bytes"
	"context"
	"debug/buildinfo"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
)

const (
	pluginName = "k3snet"
	// containerd calls a plugin of this name for every pod, whatever the
	// conflist says.
	loopbackName = "loopback"

	pluginPackage = "k3snet.io/k3snet/plugins/k3snet"
)

// leftover matches the temporary files of an installer that was killed.
var leftover = regexp.MustCompile(`^\.(k3snet\.new|(k3snet|loopback)[0-9]+)$`)

// Update is what a CNI directory lacks.
type Update struct {
	// Files do not hold the plugin yet.
	Files []string

	binDir  string
	program []byte
}

// Compare holds binDir against the plugin at source. That belongs there under
// its own name, and also as `loopback` unless the host has its own.
func Compare(source, binDir string) (Update, error) {
	program, err := os.ReadFile(source)
	if err != nil {
		return Update{}, fmt.Errorf("read the plugin, which belongs beside k3snet-daemon: %w", err)
	}
	if !isPlugin(bytes.NewReader(program)) {
		return Update{}, fmt.Errorf("%s is not k3snet's CNI plugin", source)
	}
	u := Update{binDir: binDir, program: program}
	for _, file := range places(binDir) {
		if info, err := os.Lstat(file); err != nil || info.Mode() != 0o755 || !files.Holds(file, program) {
			u.Files = append(u.Files, file)
		}
	}
	return u, nil
}

// Write returns the files that it wrote. Each appears by rename: a running ADD
// keeps the old program, and none ever starts half of one.
func (u Update) Write(ctx context.Context) ([]string, error) {
	if len(u.Files) == 0 {
		return nil, nil
	}
	if err := os.MkdirAll(u.binDir, 0o755); err != nil {
		return nil, err
	}
	unlock, err := files.Lock(ctx, u.binDir)
	if err != nil {
		return nil, err
	}
	defer unlock()
	_ = kernel.Remove(files.Items(leftovers(u.binDir)...)) // they only take space
	for i, file := range u.Files {
		if err := files.WriteDurably(file, u.program, 0o755); err != nil {
			return u.Files[:i], fmt.Errorf("install %s: %w", file, err)
		}
	}
	return u.Files, nil
}

// Owned lists the plugin in binDir, and `loopback` if it is a copy of any
// version of it.
func Owned(binDir string) (items []kernel.Item) {
	for _, file := range append(places(binDir), leftovers(binDir)...) {
		if files.Exists(file) {
			items = append(items, kernel.Item{Name: file, Remove: func() error { return files.Remove(file) }})
		}
	}
	return items
}

// places returns the paths that are the plugin's to take. A dangling link counts
// as the host's: k3s links each plugin to a file that a container cannot see.
func places(binDir string) []string {
	plugin, loopback := filepath.Join(binDir, pluginName), filepath.Join(binDir, loopbackName)
	if files.Exists(loopback) && !isOurs(loopback) {
		return []string{plugin}
	}
	return []string{plugin, loopback}
}

func leftovers(binDir string) (paths []string) {
	entries, _ := os.ReadDir(binDir)
	for _, entry := range entries {
		if entry.Type().IsRegular() && leftover.MatchString(entry.Name()) {
			paths = append(paths, filepath.Join(binDir, entry.Name()))
		}
	}
	return paths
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
