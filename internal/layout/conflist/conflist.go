// Package conflist reads CNI configurations as a runtime would, and keeps ours.
package conflist

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/textfile"
)

// Name sorts before the files of flannel and most other networks.
const Name = "05-k3snet.conflist"

// Path returns where our conflist goes.
func Path(dir string) string { return filepath.Join(dir, Name) }

const maxFile = 1 << 20

// Generated is the conflist that the daemon writes. The node's own values are in
// node.json, which a reboot removes: the plugin then waits for the daemon instead
// of starting pods on a network that is not there yet.
const Generated = `{
  "cniVersion": "1.0.0",
  "cniVersions": ["1.0.0", "1.1.0"],
  "name": "cbr0",
  "plugins": [
    {
      "type": "k3snet",
      "capabilities": {"portMappings": true, "bandwidth": true, "ips": true}
    }
  ]
}
`

// Conf is a conflist, or the configuration of one plugin.
type Conf struct {
	Name, Type string
	Plugins    []Conf
	// Multus names the network that it calls in one of these, or takes the next.
	Delegates      []Conf
	ClusterNetwork string
}

// Read never blocks, whatever the path names.
func Read(path string) (text []byte, c Conf, err error) {
	text, err = textfile.ReadRegular(path, maxFile)
	if err == nil {
		err = json.Unmarshal(text, &c)
	}
	return text, c, err
}

// Types returns the chain of plugins.
func (c Conf) Types() (types []string) {
	if c.Type != "" {
		return []string{c.Type}
	}
	for _, p := range c.Plugins {
		types = append(types, p.Type)
	}
	return types
}

func (c Conf) callsUs() bool {
	return c.Type == "k3snet" || slices.ContainsFunc(slices.Concat(c.Plugins, c.Delegates), Conf.callsUs) ||
		filepath.Base(c.ClusterNetwork) == Name
}

func (c Conf) callsNext() bool {
	return strings.HasPrefix(c.Type, "multus") && len(c.Delegates) == 0 && c.ClusterNetwork == "" ||
		slices.ContainsFunc(c.Plugins, Conf.callsNext)
}

// Files returns those that a runtime reads, in its order. dir need not exist.
func Files(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() && slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(e.Name())) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths
}

// InForce returns the file that the runtime uses, if there is one, and whether it
// calls k3snet, itself or through Multus.
func InForce(dir string) (path string, callsUs bool) {
	for _, file := range Files(dir) {
		path = cmp.Or(path, file)
		if _, c, err := Read(file); err != nil || !c.callsNext() {
			return path, err == nil && c.callsUs()
		}
	}
	return path, false
}

// EnsureGenerated puts Generated in place, and reports whether it had to. Service
// meshes add their plugin to the conflist that they find, and such entries stay.
func EnsureGenerated(dir string) (changed bool, err error) {
	path := Path(dir)
	text, c, err := Read(path)
	var have, want map[string]any
	extended := err == nil && len(c.Plugins) > 1 && c.Plugins[0].Type == "k3snet" && json.Unmarshal(text, &have) == nil
	if !extended {
		return files.Ensure(path, []byte(Generated), 0o644)
	}
	if err := json.Unmarshal([]byte(Generated), &want); err != nil {
		return false, err
	}
	if chain, ok := have["plugins"].([]any); ok && len(chain) > 0 {
		want["plugins"] = append(want["plugins"].([]any), chain[1:]...)
	}
	if reflect.DeepEqual(have, want) {
		return false, nil
	}
	data, err := json.MarshalIndent(want, "", "  ")
	if err != nil {
		return false, err
	}
	return files.Ensure(path, data, 0o644)
}
