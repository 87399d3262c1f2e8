// Package node keeps what the node's own pods need: the bridge, their leases and
// host ports, and the files that tell the runtime and the plugin.
package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

// Files writes node.json, subnet.env and the conflist as the plan's gate says, and
// tells the plan what the disk holds.
type Files struct {
	CNI config.CNI
	// Custom is set if the conflist is the user's to write.
	Custom     bool
	SubnetFile string

	// given is the user's conflist, to be copied in place of the generated one.
	given []byte
	// copied is set once given has replaced what an earlier daemon left.
	copied  bool
	written wantedFiles
	failed  bool
	found   *plan.Files
}

// wantedFiles is all that the files depend on.
type wantedFiles struct {
	settings  *layout.PodSettings
	open      bool
	subnetEnv string
	// A change of owner changes the files behind our back.
	owner plan.Owner
}

// TakeBridge makes the default bridge give way to the one on which the user's
// conflist has flannel's plugin put the pods. Open reports a conflist that is missing.
func TakeBridge(cfg *config.Config) {
	paths := []string{cfg.CNI.ConfFile}
	if cfg.Mode == config.ModeCustom {
		paths = conflist.Files(cfg.CNI.ConfDir)
	}
	if _, text, _ := conflist.Primary(paths); cfg.Bridge == layout.Bridge {
		cfg.Bridge = cmp.Or(conflist.FlannelBridge(text), cfg.Bridge)
	}
}

// Open reads the user's conflist, if there is one.
func (f *Files) Open(_ context.Context, facts *plan.Facts) error {
	if f.CNI.ConfFile == "" {
		return nil
	}
	text, c, err := conflist.Read(f.CNI.ConfFile)
	if err == nil && (c.Name == "" || len(c.Plugins) == 0) {
		err = errors.New(`a conflist needs a "name" and a list of "plugins"`)
	}
	if err != nil {
		return fmt.Errorf("the conflist %s: %w", f.CNI.ConfFile, err)
	}
	// Two bridges would have the gateway's address, and no pod could be reached.
	if theirs, ours := conflist.FlannelBridge(text), facts.Config.Bridge; theirs != "" && theirs != ours {
		return fmt.Errorf("%w: %s puts the pods on the bridge %.40s, but bridge is %s; leave that setting out",
			plan.ErrMisconfigured, f.CNI.ConfFile, theirs, ours)
	}
	f.given = text
	return nil
}

// Apply is polled, since files send no notification.
func (f *Files) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	want := wantedFiles{settings: p.Gate.Settings, open: p.Gate.Open, owner: p.Ownership.Owner}
	if want.open {
		want.subnetEnv = p.Network.SubnetEnv
	}
	o.Waiting = !want.open
	if !audit && reflect.DeepEqual(want, f.written) {
		return o
	}
	f.written = want

	wroteConflist, err := f.write(want)
	o.RepairedIf(wroteConflist && p.Gate.Served, "file")
	if want.open || err != nil || f.failed {
		o.Tried(status.CNIConfig, err, loop.Unready,
			"Check that the disk has room and the directory is writable; if it is not root's, give it to root or set the chart value dacOverride=true")
	}
	f.failed = err != nil

	var found plan.Files
	found.InForce, found.CallsUs = conflist.InForce(f.CNI.ConfDir)
	_, _, primary := conflist.Primary(conflist.Files(f.CNI.ConfDir))
	found.Alone = slices.Equal(primary.Types(), []string{"k3snet"})
	found.Settings, _ = pods.ReadSettings() // a damaged one starts no pod either
	if !reflect.DeepEqual(&found, f.found) {
		f.found = &found
		o.Learn = func(facts *plan.Facts) { facts.Files = &found }
	}
	// With a conflist of their own, users may well call other plugins.
	if !f.Custom {
		var rival error
		if p.Network != nil && !found.CallsUs && found.InForce != "" && found.InForce < conflist.Path(f.CNI.ConfDir) {
			rival = fmt.Errorf("the runtime uses %s, which does not call k3snet", found.InForce)
		}
		o.Found(status.ConflistInForce, rival, loop.Degraded, "Remove that file, or rename it to sort after "+conflist.Name)
	}
	if p.Network != nil && (f.Custom || f.given != nil) {
		o.Found(status.ConflistFits, f.compare(p.Network.Pods), loop.Degraded, "Restart the daemon after the change, and then the pods")
	}
	return o
}

// compare holds the user's conflist against the settings.
func (f *Files) compare(settings layout.PodSettings) error {
	path, text := f.CNI.ConfFile, f.given
	if f.Custom {
		path, text, _ = conflist.Primary(conflist.Files(f.CNI.ConfDir))
	}
	if found := conflist.Differences(text, settings, f.SubnetFile); len(found) > 0 {
		return fmt.Errorf("%s: %s", path, strings.Join(found, "; "))
	}
	return nil
}

// write leaves the conflist for last: it tells the kubelet that pods can start.
func (f *Files) write(want wantedFiles) (wroteConflist bool, err error) {
	if want.settings != nil {
		_, err = pods.WriteSettings(*want.settings)
	}
	if !want.open || err != nil {
		return false, err
	}
	var subnetErr error
	if f.SubnetFile != "" {
		_, subnetErr = files.Ensure(f.SubnetFile, []byte(want.subnetEnv), 0o644)
	}
	switch path := conflist.Path(f.CNI.ConfDir); {
	case f.Custom:
		// Ours would win over the user's. A file of that name with other content is theirs.
		if files.Holds(path, []byte(conflist.Generated)) {
			err = files.Remove(path)
		}
	case f.given == nil:
		wroteConflist, err = conflist.Ensure(f.CNI.ConfDir, []byte(conflist.Generated))
	case f.copied:
		wroteConflist, err = conflist.Ensure(f.CNI.ConfDir, f.given)
	default:
		// An entry that the user has dropped would pass for a mesh's.
		wroteConflist, err = files.Ensure(path, f.given, 0o644)
		f.copied = err == nil
	}
	return wroteConflist, errors.Join(subnetErr, err)
}

// Owned lists the conflist, and subnet.env unless flannel has written it since.
// node.json goes with the run directory: the runtime may still call the plugin.
func (f *Files) Owned(context.Context) ([]kernel.Item, error) {
	items := files.FileItem(conflist.Path(f.CNI.ConfDir))
	if data, _ := files.Read(f.SubnetFile, files.MaxState); bytes.HasSuffix(data, []byte(layout.SubnetEnvMark)) {
		items = append(items, files.FileItem(f.SubnetFile)...)
	}
	return append(items, files.EmptyDir(filepath.Dir(flannel.SubnetFile))), nil
}
