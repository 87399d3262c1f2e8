// Package files holds the file operations of plugin and daemon. They work in
// directories that others write to, so none of them blocks on a FIFO or a device.
package files

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/layout"
)

// MaxState is a limit for Read that suits every file that k3snet writes.
const MaxState = 8 << 20

// The reasons for which Read refuses a file.
var (
	ErrNotRegular = errors.New("not a regular file")
	ErrTooLarge   = errors.New("file too large")
)

// open does not wait for the other end of a FIFO. A file that it makes is private.
func open(path string, flags int) (*os.File, error) {
	return os.OpenFile(path, flags|unix.O_NONBLOCK|unix.O_NOCTTY, 0o600)
}

// Read returns the content of a regular file of at most limit bytes. It follows
// symbolic links. Its errors are of type *fs.PathError.
func Read(path string, limit int) ([]byte, error) {
	f, err := open(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	tooLarge := &fs.PathError{Op: "read", Path: path, Err: ErrTooLarge}
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, &fs.PathError{Op: "read", Path: path, Err: ErrNotRegular}
	case info.Size() > int64(limit):
		return nil, tooLarge
	}
	// The size is only a hint: a file may grow, and those in /proc have none.
	content := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if _, err := content.ReadFrom(io.LimitReader(f, int64(limit)+1)); err != nil {
		return nil, err
	}
	if content.Len() > limit {
		return nil, tooLarge
	}
	return content.Bytes(), nil
}

// Write replaces a file atomically, and makes its directory if need be. After a
// power cut the file may be empty.
func Write(path string, data []byte, mode fs.FileMode) error {
	return replace(path, data, mode, func(pending *renameio.PendingFile) error {
		if err := pending.Close(); err != nil {
			return err
		}
		return os.Rename(pending.Name(), path)
	})
}

// WriteDurably is Write for a file that must be whole after a power cut.
func WriteDurably(path string, data []byte, mode fs.FileMode) error {
	return replace(path, data, mode, (*renameio.PendingFile).CloseAtomicallyReplace)
}

func replace(path string, data []byte, mode fs.FileMode, commit func(*renameio.PendingFile) error) error {
	pending, err := withDirectory(path, func() (*renameio.PendingFile, error) {
		return renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	})
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	_, err = pending.Write(data)
	if err == nil {
		err = commit(pending)
	}
	if err != nil {
		_ = pending.Cleanup()
		return &fs.PathError{Op: "writing", Path: path, Err: err}
	}
	return nil
}

// withDirectory calls create, and again once it has made path's missing directory.
func withDirectory[F any](path string, create func() (*F, error)) (*F, error) {
	f, err := create()
	if !errors.Is(err, fs.ErrNotExist) {
		return f, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	return create()
}

// Holds reports whether path is a regular file with just this content.
func Holds(path string, data []byte) bool {
	have, err := Read(path, len(data))
	return err == nil && bytes.Equal(have, data)
}

// Ensure writes a file durably, unless it holds data already.
func Ensure(path string, data []byte, mode fs.FileMode) (changed bool, err error) {
	if Holds(path, data) {
		return false, nil
	}
	err = WriteDurably(path, data, mode)
	return err == nil, err
}

// WriteInPlace opens path with further flags, such as os.O_CREATE, and writes
// data at its start. It is not atomic.
func WriteInPlace(path string, flags int, data []byte) error {
	f, err := open(path, os.O_WRONLY|flags)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}

// Remove deletes a file, if there is one.
func Remove(path string) error {
	if err := os.Remove(path); !Missing(err) {
		return err
	}
	return nil
}

// ReadJSON decodes a file into v. It reports false if the file is missing or damaged.
func ReadJSON(path string, v any) bool {
	data, err := Read(path, MaxState)
	return err == nil && json.Unmarshal(data, v) == nil
}

// WriteJSON is Write for a private file that holds v.
func WriteJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return Write(path, data, 0o600)
}

// Missing reports whether err says that a path leads nowhere.
func Missing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENAMETOOLONG)
}

// Exists reports whether anything has this path, be it a dangling symbolic link.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Names lists a directory in no order, without hidden files. A missing one is empty.
//
// In a subdirectory of the run directory, a hidden file is a Write in progress.
// One that is a minute old has lost its writer, and is deleted.
func Names(dir string) ([]string, error) {
	f, err := open(dir, os.O_RDONLY|unix.O_DIRECTORY)
	if Missing(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	all, err := f.Readdirnames(0)
	if err != nil && !Missing(err) {
		return nil, err
	}
	names := all[:0]
	for _, name := range all {
		if !strings.HasPrefix(name, ".") {
			names = append(names, name)
		} else if filepath.Dir(dir) == layout.RunDir {
			removeIfOld(filepath.Join(dir, name))
		}
	}
	return names, nil
}

func removeIfOld(path string) {
	if info, err := os.Lstat(path); err == nil && time.Since(info.ModTime()).Abs() > time.Minute {
		_ = os.Remove(path)
	}
}
