package takeover

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/internal/textfile"
)

const (
	flannelKeyFile = "/run/flannel/wgkey"
	subnetFile     = "/run/flannel/subnet.env"
	// shelved ends the name of a conflist that no runtime reads any more.
	shelved = ".k3snet-saved"
	maxFile = 1 << 20
)

func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, mode, renameio.WithTempDir(filepath.Dir(path)))
}

// copyKey copies a private key if it is the one that the peers know as public.
func copyKey(from, to, public string) error {
	read := func(path string) (wgtypes.Key, error) {
		text, err := textfile.Read(path, maxFile)
		if err != nil {
			return wgtypes.Key{}, err
		}
		key, err := wgtypes.ParseKey(strings.TrimSpace(string(text)))
		if err != nil || key.PublicKey().String() != public {
			return key, fmt.Errorf("%s does not hold the key that the Node publishes", path)
		}
		return key, nil
	}
	if _, err := read(to); err == nil {
		return nil
	}
	key, err := read(from)
	if err != nil {
		return err
	}
	// flanneld takes no newline.
	return writeFile(to, []byte(key.String()), 0o600)
}

func readSubnetFile() (map[string]string, error) {
	text, err := textfile.Read(subnetFile, maxFile)
	env := map[string]string{}
	for _, line := range strings.Fields(string(text)) {
		key, value, _ := strings.Cut(line, "=")
		env[key] = value
	}
	return env, err
}

func (n Node) confFiles(suffixes ...string) (paths []string) {
	entries, _ := os.ReadDir(n.Config.CNI.ConfDir) // it need not exist
	for _, e := range entries {
		if slices.Contains(suffixes, filepath.Ext(e.Name())) {
			paths = append(paths, filepath.Join(n.Config.CNI.ConfDir, e.Name()))
		}
	}
	return paths
}

// pluginTypes returns the chain in a CNI configuration, or nil.
func pluginTypes(path string) (types []string) {
	var conf struct {
		Type    string
		Plugins []struct{ Type string }
	}
	if text, err := textfile.Read(path, maxFile); err != nil || json.Unmarshal(text, &conf) != nil {
		return nil
	}
	if conf.Type != "" {
		return []string{conf.Type}
	}
	for _, p := range conf.Plugins {
		types = append(types, p.Type)
	}
	return types
}

// conflists returns the CNI configurations that start with flannel's plugin.
func (n Node) conflists() []string {
	return slices.DeleteFunc(n.confFiles(nodefiles.ConfSuffixes...), func(path string) bool {
		// Ours may be a copy of the user's, with any plugin in it.
		return slices.Index(pluginTypes(path), "flannel") != 0 || filepath.Base(path) == nodefiles.ConflistName
	})
}

// shelveConflists keeps the files, since only flannel's DaemonSet would write
// them again.
func (n Node) shelveConflists() error {
	for _, path := range n.conflists() {
		if err := os.Rename(path, path+shelved); err != nil {
			return err
		}
		slog.Info("set flannel's conflist aside", "file", path+shelved)
	}
	return nil
}

// RestoreConflists puts back those of flannel's that it has not written anew.
func (n Node) RestoreConflists() error {
	for _, path := range n.confFiles(shelved) {
		if err := os.Link(path, strings.TrimSuffix(path, shelved)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := os.Remove(path); err != nil {
			return err
		}
	}
	return nil
}
