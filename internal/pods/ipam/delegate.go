package ipam

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
)

// ErrNoPlugin means that a delegate is not installed.
var ErrNoPlugin = errors.New("install it, or correct ipam's type")

// Delegate is another IPAM plugin, with all that it takes to run it again later.
//
// The CNI library's invoke would link OpenTelemetry, net/http and crypto/tls, and every pod would pay for their start.
type Delegate struct {
	Type string `json:"type"`
	// Conf is the whole entry, for its standard input.
	Conf string `json:"conf"`
	// Path and Args are CNI_PATH and CNI_ARGS.
	Path string `json:"path"`
	Args string `json:"args,omitempty"`
}

// Run runs a verb, for no attachment if owner is zero. The plugin's own error is wrapped, with its code.
func (d Delegate) Run(verb string, owner Owner) (stdout []byte, err error) {
	path, err := d.find()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(path)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+verb, "CNI_PATH="+d.Path, "CNI_ARGS="+d.Args,
		"CNI_CONTAINERID="+owner.ContainerID, "CNI_IFNAME="+owner.IfName)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(d.Conf), &stderr
	stdout, err = cmd.Output()
	if err == nil {
		_, _ = stderr.WriteTo(os.Stderr)
		return stdout, nil
	}
	if own := (&types.Error{}); json.Unmarshal(stdout, own) == nil && own.Msg != "" {
		return nil, fmt.Errorf("ipam %s: %w", d.Type, own)
	}
	return nil, fmt.Errorf("ipam %s: %w: %.400q", d.Type, err, slices.Concat(stdout, stderr.Bytes()))
}

func (d Delegate) find() (string, error) {
	for _, dir := range filepath.SplitList(d.Path) {
		if path, err := filepath.Abs(filepath.Join(dir, d.Type)); err == nil && dir != "" {
			if _, err := exec.LookPath(path); err == nil {
				return path, nil
			}
		}
	}
	return "", fmt.Errorf("the IPAM plugin %s is not in CNI_PATH %.200q: %w", d.Type, d.Path, ErrNoPlugin)
}

// Add runs ADD, and returns its result in the newest format.
func (d Delegate) Add(owner Owner) (*current.Result, error) {
	stdout, err := d.Run("ADD", owner)
	if err != nil {
		return nil, err
	}
	result, err := d.parse(stdout)
	if err != nil {
		return nil, fmt.Errorf("ipam %s: its result %.200q: %w", d.Type, stdout, err)
	}
	return result, nil
}

func (d Delegate) parse(stdout []byte) (*current.Result, error) {
	// A plugin that names no version means the one that it was asked for.
	var asked struct{ CNIVersion string }
	var given struct {
		CNIVersion  string
		IPs, Routes []*struct{}
	}
	if err := errors.Join(json.Unmarshal([]byte(d.Conf), &asked), json.Unmarshal(stdout, &given)); err != nil {
		return nil, err
	}
	if slices.Contains(given.IPs, nil) || slices.Contains(given.Routes, nil) {
		return nil, errors.New("null does not belong in its lists")
	}
	version := cmp.Or(given.CNIVersion, asked.CNIVersion, "0.1.0")
	if given.CNIVersion == "" {
		var fields map[string]any
		if err := json.Unmarshal(stdout, &fields); err != nil || fields == nil {
			return nil, errors.New("it is not a JSON object")
		}
		fields["cniVersion"] = version
		stdout, _ = json.Marshal(fields) // it has just been decoded
	}
	raw, err := create.Create(version, stdout)
	if err != nil {
		return nil, err
	}
	result, err := current.GetResult(raw)
	if err == nil && len(result.IPs) == 0 {
		err = errors.New("it has no address")
	}
	return result, err
}
