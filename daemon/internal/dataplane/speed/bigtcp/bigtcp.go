// Package bigtcp raises the GSO and GRO limits of uplinks and tunnels, so that
// the pods' large segments pass them whole, and puts the limits back.
package bigtcp

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
	"github.com/vishvananda/netlink"
)

// size is what the plugin gives the pods.
const size = 192 << 10

const savedName = "big-tcp.json"

// limits are a link's GSO and GRO sizes for IPv6, then those for IPv4.
type limits [4]uint32

// saved holds, by ifindex, the limits that were found.
type saved struct {
	Version int            `json:"version"`
	Links   map[int]limits `json:"links"`
}

// Apply raises the limits of the links with these indexes, and restores those
// of any other that it once raised; with no links it undoes everything. dir,
// which a reboot must empty, keeps what was found. It returns the names of the
// links that cannot take large segments.
func Apply(dir string, indexes []int) (unable []string, err error) {
	path := filepath.Join(dir, savedName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && len(indexes) == 0 {
		return nil, nil
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var s saved
	if json.Unmarshal(data, &s) != nil || s.Links == nil {
		s = saved{Version: 1, Links: map[int]limits{}}
	}

	for index, old := range s.Links {
		if slices.Contains(indexes, index) {
			continue
		}
		link, err := netlink.LinkByIndex(index)
		if err == nil {
			err = set(link, old)
		}
		if err != nil && !errors.As(err, &netlink.LinkNotFoundError{}) {
			return nil, err
		}
		delete(s.Links, index)
		if err := s.write(path); err != nil {
			return nil, err
		}
	}
	for _, index := range indexes {
		link, err := netlink.LinkByIndex(index)
		if err != nil {
			return nil, fmt.Errorf("reading link %d: %w", index, err)
		}
		// A VXLAN device with a parent reports the parent's limit, whether
		// or not this kernel's tunnels can do it.
		if vxlan, ok := link.(*netlink.Vxlan); ok && vxlan.VtepDevIndex != 0 || link.Attrs().TSOMaxSize < size {
			unable = append(unable, link.Attrs().Name)
			continue
		}
		want := limitsOf(link)
		if _, ok := s.Links[index]; !ok {
			s.Links[index] = want
			if err := s.write(path); err != nil {
				return nil, err
			}
		}
		for i, have := range want {
			if have != 0 { // else the kernel has no such limit
				want[i] = max(have, size)
			}
		}
		if err := set(link, want); err != nil {
			return nil, err
		}
	}
	if len(indexes) == 0 {
		return nil, os.Remove(path)
	}
	return unable, nil
}

// Installed reports whether there are limits to restore.
func Installed(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, savedName))
	return err == nil
}

func (s saved) write(path string) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o644, renameio.WithTempDir(filepath.Dir(path)))
}

func limitsOf(link netlink.Link) limits {
	a := link.Attrs()
	return limits{a.GSOMaxSize, a.GROMaxSize, a.GSOIPv4MaxSize, a.GROIPv4MaxSize}
}

// set writes IPv6's limits first, since lowering them lowers IPv4's too.
func set(link netlink.Link, want limits) error {
	if limitsOf(link) == want {
		return nil
	}
	for i, write := range []func(netlink.Link, int) error{
		netlink.LinkSetGSOMaxSize, netlink.LinkSetGROMaxSize, netlink.LinkSetGSOIPv4MaxSize, netlink.LinkSetGROIPv4MaxSize,
	} {
		if want[i] == 0 {
			continue
		}
		if err := write(link, int(want[i])); err != nil {
			return fmt.Errorf("setting the GSO and GRO limits of %s: %w", link.Attrs().Name, err)
		}
	}
	return nil
}
