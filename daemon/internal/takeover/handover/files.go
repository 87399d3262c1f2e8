package handover

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/daemon/internal/dataplane/routing"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/internal/textfile"
)

// shelved ends the name of a conflist that no runtime reads any more.
const shelved = ".k3snet-saved"

// copyKey copies a private key if it is the one that the peers know as public.
func copyKey(from, to, public string) error {
	read := func(path string) (wgtypes.Key, error) {
		key, err := routing.ReadKey(path)
		if err == nil && key.PublicKey().String() != public {
			err = fmt.Errorf("%s does not hold the key that the Node publishes", path)
		}
		return key, err
	}
	if _, err := read(to); err == nil {
		return nil
	}
	if to != flannel.KeyFile && !routing.MayWriteKey(to) {
		return fmt.Errorf("%s is not k3snet's to overwrite", to)
	}
	key, err := read(from)
	if err != nil {
		return err
	}
	return routing.WriteKey(to, key)
}

func readSubnetFile() (map[string]string, error) {
	text, err := textfile.ReadRegular(flannel.SubnetFile, 1<<20)
	env := map[string]string{}
	for _, line := range strings.Fields(string(text)) {
		key, value, _ := strings.Cut(line, "=")
		env[key] = value
	}
	return env, err
}

// pluginTypes returns the chain in a CNI configuration, or nil.
func pluginTypes(path string) []string {
	_, c, _ := conflist.Read(path)
	return c.Types()
}

// conflists returns the CNI configurations that start with flannel's plugin.
func (h site) conflists() []string { return conflistsIn(h.cfg.CNI.ConfDir) }

func conflistsIn(dir string) []string {
	return slices.DeleteFunc(conflist.Files(dir), func(path string) bool {
		// Ours may be a copy of the user's, with any plugin in it.
		return slices.Index(pluginTypes(path), flannel.Plugin) != 0 || filepath.Base(path) == conflist.Name
	})
}

// shelveConflists keeps the files, since only flannel's DaemonSet would write
// them again.
func (h site) shelveConflists() error {
	for _, path := range h.conflists() {
		if err := os.Rename(path, path+shelved); err != nil {
			return err
		}
		slog.Info("set flannel's conflist aside", "file", path+shelved)
	}
	return nil
}

// restoreConflists puts back those of flannel's that it has not written anew.
func (h site) restoreConflists() error {
	entries, _ := os.ReadDir(h.cfg.CNI.ConfDir) // it need not exist
	for _, e := range entries {
		path := filepath.Join(h.cfg.CNI.ConfDir, e.Name())
		if !strings.HasSuffix(path, shelved) {
			continue
		}
		if err := os.Link(path, strings.TrimSuffix(path, shelved)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := os.Remove(path); err != nil {
			return err
		}
	}
	return nil
}
