package files

import (
	"os"

	"k3snet.io/k3snet/internal/kernel"
)

// Items returns an item for each of the paths that exists. A directory goes with
// all that is in it.
func Items(paths ...string) (items []kernel.Item) {
	for _, path := range paths {
		if Exists(path) {
			items = append(items, kernel.Item{Name: path, Remove: func() error { return os.RemoveAll(path) }})
		}
	}
	return items
}

// EmptyDir returns an unlisted item that removes a directory, unless it has
// other files or is a mount.
func EmptyDir(path string) kernel.Item {
	return kernel.Item{Remove: func() error {
		_ = os.Remove(path)
		return nil
	}}
}

// FileItem returns an item for a single file, if it exists.
func FileItem(path string) []kernel.Item {
	if !Exists(path) {
		return nil
	}
	return []kernel.Item{{Name: "file " + path, Remove: func() error { return Remove(path) }}}
}
