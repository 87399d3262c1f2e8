package nodefiles

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/textfile"
	"k3snet.io/k3snet/pkg/config"
)

// ConflistName sorts before the files of flannel and most other networks.
const ConflistName = "05-k3snet.conflist"

// ConfSuffixes end the names of the files that a runtime reads.
var ConfSuffixes = []string{".conflist", ".conf", ".json"}

const maxConflist = 1 << 20

// The node's own values are in node.json, which a reboot removes: the plugin
// then waits for the daemon instead of starting pods on a network that is not
// there yet.
const ownConflist = `{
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

type conflist struct {
	Name, Type string
	Plugins    []conflist
	// Multus names the network that it calls in one of these, or takes the next.
	Delegates      []conflist
	ClusterNetwork string
}

func readConflist(path string) (data []byte, list conflist, err error) {
	if data, err = textfile.Read(path, maxConflist); err == nil {
		err = json.Unmarshal(data, &list)
	}
	return data, list, err
}

func (c conflist) callsUs() bool {
	return c.Type == "k3snet" || slices.ContainsFunc(slices.Concat(c.Plugins, c.Delegates), conflist.callsUs) ||
		filepath.Base(c.ClusterNetwork) == ConflistName
}

func (c conflist) callsNext() bool {
	return strings.HasPrefix(c.Type, "multus") && len(c.Delegates) == 0 && c.ClusterNetwork == "" ||
		slices.ContainsFunc(c.Plugins, conflist.callsNext)
}

// Conflist returns the conflist to write: the user's, if there is one.
func Conflist(cfg config.CNI) ([]byte, error) {
	if cfg.ConfFile == "" {
		return []byte(ownConflist), nil
	}
	data, list, err := readConflist(cfg.ConfFile)
	if err == nil && (list.Name == "" || len(list.Plugins) == 0) {
		err = errors.New(`a conflist needs a "name" and a list of "plugins"`)
	}
	if err != nil {
		return nil, fmt.Errorf("the conflist %s: %w", cfg.ConfFile, err)
	}
	return data, nil
}

// ConflistPath returns where the conflist goes.
func ConflistPath(cfg config.CNI) string { return filepath.Join(cfg.ConfDir, ConflistName) }

// WriteConflist puts data in place, and reports whether it had to. Service
// meshes add their plugin to the conflist that they find; in the generated one,
// such entries stay.
func WriteConflist(cfg config.CNI, data []byte) (bool, error) {
	path := ConflistPath(cfg)
	if cfg.ConfFile != "" {
		return Write(path, data)
	}
	if holds(path, data) {
		return false, nil
	}
	var have, want map[string]any
	text, list, err := readConflist(path)
	if err != nil || len(list.Plugins) < 2 || list.Plugins[0].Type != "k3snet" || json.Unmarshal(text, &have) != nil {
		return Write(path, data)
	}
	if err := json.Unmarshal(data, &want); err != nil {
		return false, err
	}
	if chain, ok := have["plugins"].([]any); ok && len(chain) > 0 {
		want["plugins"] = append(want["plugins"].([]any), chain[1:]...)
	}
	if reflect.DeepEqual(have, want) {
		return false, nil
	}
	if data, err = json.MarshalIndent(want, "", "  "); err != nil {
		return false, err
	}
	return Write(path, data)
}

// RetireConflist removes the generated conflist, which would win over the
// user's own. A file of that name with other content is theirs.
func RetireConflist(cfg config.CNI) error {
	if path := ConflistPath(cfg); holds(path, []byte(ownConflist)) {
		return os.Remove(path)
	}
	return nil
}

// InForce returns the file that the runtime uses, the first by name, and
// whether it calls k3snet, itself or through Multus. path is empty if there is none.
func InForce(dir string) (path string, ours bool) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() && slices.Contains(ConfSuffixes, filepath.Ext(e.Name())) {
			file := filepath.Join(dir, e.Name())
			path = cmp.Or(path, file)
			if _, list, err := readConflist(file); err != nil || !list.callsNext() {
				return path, err == nil && list.callsUs()
			}
		}
	}
	return path, false
}
