// Package conflist reads CNI configurations as a runtime would, and keeps ours.
package conflist

import (
	"encoding/json"
	"errors"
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

// maxFile is far above any real one. Decoded, a file can take a hundred times its size.
const maxFile = 256 << 10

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
	paths := Files(dir)
	if len(paths) == 0 {
		return "", false
	}
	_, _, c := Primary(paths)
	return paths[0], c.callsUs()
}

// Primary reads the file that gives pods their first interface: the first of
// paths, unless that is a Multus that calls the next. A damaged one has no content.
func Primary(paths []string) (path string, text []byte, c Conf) {
	for _, path := range paths {
		text, c, err := Read(path)
		if err != nil {
			return path, nil, Conf{}
		}
		if !c.callsNext() {
			return path, text, c
		}
	}
	return "", nil, Conf{}
}

// Ensure puts a conflist in place as ours, and reports whether it had to. Service
// meshes append their plugin to the conflist that they find, and such entries stay.
func Ensure(dir string, text []byte) (changed bool, err error) {
	path := Path(dir)
	have, present, err := Read(path)
	var base Conf
	if err != nil || json.Unmarshal(text, &base) != nil || !present.extends(base) {
		return files.Ensure(path, text, 0o644)
	}
	var found, want map[string]any
	if err := errors.Join(json.Unmarshal(have, &found), json.Unmarshal(text, &want)); err != nil {
		return false, err
	}
	chain, _ := found["plugins"].([]any)
	own, _ := want["plugins"].([]any)
	want["plugins"] = slices.Concat(own, chain[min(len(own), len(chain)):])
	// A runtime takes the highest of these without asking the plugins, and those
	// of others may not speak it.
	delete(want, "cniVersions")
	if reflect.DeepEqual(found, want) {
		return false, nil
	}
	// With indentation, a deeply nested entry would grow ten thousandfold.
	data, err := json.MarshalIndent(want, "", "")
	if err != nil {
		return false, err
	}
	return files.Ensure(path, append(data, '\n'), 0o644)
}

func (c Conf) extends(base Conf) bool {
	have, own := c.Types(), base.Types()
	return len(have) > len(own) && slices.Equal(have[:len(own)], own)
}
