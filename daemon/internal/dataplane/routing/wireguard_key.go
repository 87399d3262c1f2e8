package routing

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/internal/textfile"
)

const maxKeyFile = 1024

var errNoKey = errors.New("it does not hold a WireGuard key, which is 44 characters of base64 (wg genpsk makes one)")

// parseKey's error never shows the text, which may be a secret with a typo.
func parseKey(text string) (wgtypes.Key, error) {
	key, err := wgtypes.ParseKey(strings.TrimSpace(text))
	if err != nil {
		return wgtypes.Key{}, errNoKey
	}
	return key, nil
}

func readKey(path string) (wgtypes.Key, error) {
	text, err := textfile.Read(path, maxKeyFile)
	if err != nil {
		return wgtypes.Key{}, err
	}
	return parseKey(string(text))
}

// LoadPresharedKey reads the configured PSK, if there is one.
func (r *Router) LoadPresharedKey() (err error) {
	switch cfg := r.cfg.WireGuard; {
	case cfg.PSKFile != "":
		if r.wg.preshared, err = readKey(cfg.PSKFile); err != nil {
			return fmt.Errorf("the WireGuard PSK file %s: %w", cfg.PSKFile, err)
		}
	case cfg.PSK != "":
		if r.wg.preshared, err = parseKey(cfg.PSK); err != nil {
			return fmt.Errorf("the WireGuard PSK: %w", err)
		}
	}
	return nil
}

// WireGuardKey returns the node's public key. If the key file is missing or
// damaged it is written anew: with the key in use, or else with a new one.
func (r *Router) WireGuardKey() (string, error) {
	path := r.cfg.WireGuard.KeyFile
	stored, err := readKey(path)
	// A file that cannot be read just now is not a damaged one.
	if _, unreadable := errors.AsType[syscall.Errno](err); unreadable && !errors.Is(err, fs.ErrNotExist) {
		if err = fmt.Errorf("reading the WireGuard key: %w", err); r.wg.private == (wgtypes.Key{}) {
			return "", err
		}
		return r.wg.private.PublicKey().String(), err
	}
	if err == nil {
		// A key from a read-only Secret has the mode that its owner gave it.
		if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o077 != 0 {
			_ = os.Chmod(path, 0o600)
		}
		r.wg.private = stored
		return stored.PublicKey().String(), nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("replacing the damaged WireGuard key file", "file", path)
	}
	key := r.wg.private
	if key == (wgtypes.Key{}) {
		if key, err = r.keyInUse(); err != nil {
			return "", err
		}
	}
	if err = os.MkdirAll(filepath.Dir(path), 0o700); err == nil {
		err = renameio.WriteFile(path, []byte(key.String()), 0o600, renameio.WithStaticPermissions(0o600), renameio.WithTempDir(filepath.Dir(path)))
	}
	if err != nil {
		err = fmt.Errorf("storing the WireGuard key: %w", err)
		if r.wg.private == (wgtypes.Key{}) {
			return "", err
		}
	}
	// With a key in use, traffic goes on even if the disk is full.
	r.wg.private = key
	return key.PublicKey().String(), err
}

// keyInUse returns the key of a device that outlived the daemon, or a new one.
func (r *Router) keyInUse() (wgtypes.Key, error) {
	found, _, err := r.findTunnels()
	if err != nil {
		return wgtypes.Key{}, err
	}
	if client, err := wgctrl.New(); err == nil {
		defer func() { _ = client.Close() }()
		for _, l := range found {
			if dev, err := client.Device(l.Name); err == nil && dev.PrivateKey != (wgtypes.Key{}) {
				return dev.PrivateKey, nil
			}
		}
	}
	return wgtypes.GeneratePrivateKey()
}
