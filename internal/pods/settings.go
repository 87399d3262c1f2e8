// Package pods manages the pods of one node: the bridge, each pod's veth pair,
// its addresses, host ports and bandwidth limits.
//
// The CNI plugin works through a [Network]. The daemon describes the node with
// [WriteSettings] and keeps it that way by repairs. Any number of processes may
// do either at once. Whether a pod lives is decided by the kernel alone: it does
// while its veth exists.
package pods

import (
	"encoding/json"
	"errors"
	"fmt"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
)

const (
	// stateMode is the mode of the files in the run directory.
	stateMode = 0o600
	// formatVersion changes only when older readers must not use a file. Fields
	// are added without that.
	formatVersion = 1
)

type storedSettings struct {
	Version int `json:"version"`
	layout.PodSettings
}

// WriteSettings replaces node.json atomically, unless it says n already.
func WriteSettings(n layout.PodSettings) (changed bool, err error) {
	data, err := json.Marshal(storedSettings{formatVersion, n})
	if err != nil {
		return false, err
	}
	return files.Ensure(layout.NodeFile, append(data, '\n'), stateMode)
}

// ReadSettings reads node.json. The error wraps fs.ErrNotExist if there is none.
func ReadSettings() (layout.PodSettings, error) {
	data, err := files.Read(layout.NodeFile, files.MaxState)
	if err != nil {
		return layout.PodSettings{}, err
	}
	var stored storedSettings
	if err := json.Unmarshal(data, &stored); err != nil {
		return layout.PodSettings{}, fmt.Errorf("%s is damaged: %w", layout.NodeFile, err)
	}
	if stored.Version != formatVersion {
		return layout.PodSettings{}, fmt.Errorf("%s has version %d, not %d: plugin and daemon must come from compatible releases",
			layout.NodeFile, stored.Version, formatVersion)
	}
	return stored.PodSettings, nil
}

// The kinds of error, for errors.Is.
var (
	// ErrInvalid means that the configuration or the request cannot be met.
	ErrInvalid = errors.New("invalid configuration")
	// ErrNetNS means that the request's network namespace cannot be used.
	ErrNetNS = errors.New("invalid network namespace")
	// ErrUnavailable means that an address, a host port or a lock is taken, so
	// that the same request may succeed later.
	ErrUnavailable = errors.New("unavailable")
	// ErrNoBridgeNetfilter means that Services will fail between pods of this node.
	ErrNoBridgeNetfilter = errors.New("the br_netfilter kernel module is not loaded")
)

// kindError gives an error a kind without changing its text.
type kindError struct {
	error
	kind error
}

func (e kindError) Unwrap() []error { return []error{e.error, e.kind} }

func invalidf(format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), ErrInvalid}
}
