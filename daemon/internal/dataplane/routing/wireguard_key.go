package routing

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/textfile"
)

const maxKeyFile = 1024

var errNoKey = errors.New("it does not hold a WireGuard key, which is 44 characters of base64 (wg genpsk makes one)")

// parseKey's error never shows the text, which may be a secret with a typo.
func parseKey(text string) (wgtypes.Key, error) {
	key, err := inet.ParseKey(strings.TrimSpace(text))
	if err != nil {
		return wgtypes.Key{}, errNoKey
	}
	return key, nil
}

// ReadKey reads a file that holds one key and nothing else.
func ReadKey(path string) (wgtypes.Key, error) {
	text, err := textfile.ReadRegular(path, maxKeyFile)
	if err != nil {
		return wgtypes.Key{}, err
	}
	return parseKey(string(text))
}

// WriteKey stores a private key, with no newline, which flanneld would not take.
func WriteKey(path string, key wgtypes.Key) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return files.WriteDurably(path, []byte(key.String()), 0o600)
}

// Key keeps the node's WireGuard key in its file, and tells the plan.
type Key struct {
	// Path is the configured file.
	Path  string
	inUse wgtypes.Key
	tried bool
}

// isOurKeyFile is false for one outside our directory, which the user has given us.
func isOurKeyFile(path string) bool { return filepath.Dir(path) == layout.StateDir }

// MayWriteKey reports whether writing a key to path would destroy nothing of the user's.
func MayWriteKey(path string) bool {
	info, err := os.Stat(path)
	return isOurKeyFile(path) || errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().IsRegular() && info.Size() == 0
}

// Apply touches nothing until the plan needs a key.
func (k *Key) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	needed := p.KeyFile != ""
	if needed == k.tried && (!audit || !needed) {
		return o
	}
	k.tried = needed
	var err error
	if needed {
		err = k.load()
	} else {
		k.inUse = wgtypes.Key{} // flannel may make another
	}
	var key plan.WireGuardKey
	if k.inUse != (wgtypes.Key{}) {
		key = plan.WireGuardKey{Public: k.inUse.PublicKey().String(), Private: k.inUse}
	}
	advice := "Make room for the key file, or give another path"
	if errors.Is(err, errForeignFile) {
		advice = "Put just the private key in it, as wg genkey prints it, or give --wireguard-key-file another path"
	}
	// With a key in use, traffic goes on even if the disk is full.
	o.Tried(status.WireGuardKey, err, loop.UnreadyIf(key.Public == ""), advice)
	o.Learn = func(f *plan.Facts) { f.WireGuardKey = key }
	return o
}

var errForeignFile = errors.New("k3snet leaves it as it is")

// load writes a file that is missing, or that is ours and damaged: with the key
// in use, or else with a new one.
func (k *Key) load() error {
	key, err := ReadKey(k.Path)
	_, unreadable := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil:
		// A key from a read-only Secret has the mode that its owner gave it.
		if info, err := os.Stat(k.Path); err == nil && info.Mode().Perm()&0o077 != 0 {
			_ = os.Chmod(k.Path, 0o600)
		}
		k.inUse = key
		return nil
	case errors.Is(err, fs.ErrNotExist):
	case unreadable:
		return fmt.Errorf("reading the WireGuard key: %w", err)
	case !MayWriteKey(k.Path):
		return fmt.Errorf("the WireGuard key file %s cannot be used, and %w: %w", k.Path, errForeignFile, err)
	default:
		slog.Warn("replacing the damaged WireGuard key file", "file", k.Path)
	}

	key = k.inUse
	if key == (wgtypes.Key{}) {
		key, err = keyOfDevice()
		if err != nil {
			return err
		}
	}
	if err := WriteKey(k.Path, key); err != nil {
		return fmt.Errorf("storing the WireGuard key: %w", err)
	}
	k.inUse = key
	return nil
}

// keyOfDevice returns the key of a device that outlived the daemon, or a new one.
func keyOfDevice() (wgtypes.Key, error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return wgtypes.Key{}, err
	}
	defer conn.Close()
	tunnels, _, err := FindTunnels(conn)
	if err != nil {
		return wgtypes.Key{}, err
	}
	if client, err := wgctrl.New(); err == nil {
		defer func() { _ = client.Close() }()
		for _, l := range tunnels {
			if dev, err := client.Device(l.Name); err == nil && dev.PrivateKey != (wgtypes.Key{}) {
				return dev.PrivateKey, nil
			}
		}
	}
	return wgtypes.GeneratePrivateKey()
}

// Owned lists the key file, if it is ours, and its directory.
func (k *Key) Owned(context.Context) (items []kernel.Item, _ error) {
	if isOurKeyFile(k.Path) {
		items = files.FileItem(k.Path)
	}
	return append(items, files.EmptyDir(layout.StateDir)), nil
}
