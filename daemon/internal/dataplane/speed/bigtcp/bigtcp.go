// Package bigtcp raises the GSO and GRO limits of uplinks and tunnels, so that
// the pods' large segments pass them whole, and puts the limits back.
package bigtcp

import (
	"encoding/json"
	"fmt"
	"slices"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// size is what the plugin gives the pods.
const size = 192 << 10

const savedPath = layout.RunDir + "/big-tcp.json"

// limits are a link's GSO and GRO sizes for IPv6, then those for IPv4.
type limits [4]uint32

// saved holds, by ifindex, the limits that were found.
type saved struct {
	Version int            `json:"version"`
	Links   map[int]limits `json:"links"`
}

// Apply raises the limits of the links with these indexes, and restores those
// of any other that it once raised. It returns the names of the links that
// cannot take large segments.
func Apply(indexes []int) (unable []string, _ error) {
	data, err := files.Read(savedPath, files.MaxState)
	if err != nil && !files.Missing(err) {
		return nil, err
	}
	var s saved
	if json.Unmarshal(data, &s) != nil || s.Links == nil {
		s = saved{Version: 1, Links: map[int]limits{}}
	}
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	for index := range s.Links {
		if slices.Contains(indexes, index) {
			continue
		}
		if err := s.restore(conn, index); err != nil {
			return nil, err
		}
	}
	for _, index := range indexes {
		link, err := conn.LinkByIndex(index)
		if err != nil {
			return nil, fmt.Errorf("reading link %d: %w", index, err)
		}
		// A VXLAN device with a parent reports the parent's limit, whether
		// or not this kernel's tunnels can do it.
		if link.VXLAN.Parent != 0 || link.MaxTSO < size {
			unable = append(unable, link.Name)
		} else if err := s.raise(conn, link); err != nil {
			return nil, err
		}
	}
	if len(indexes) == 0 {
		return nil, files.Remove(savedPath)
	}
	return unable, nil
}

// Owned lists the limits that there are to restore.
func Owned() []kernel.Item {
	if !files.Exists(savedPath) {
		return nil
	}
	return []kernel.Item{{Name: "BIG TCP's limits on the uplink", Remove: func() error {
		_, err := Apply(nil)
		return err
	}}}
}

// raise saves a link's limits before it first changes them.
func (s saved) raise(conn *rtnl.Conn, link rtnl.Link) error {
	want := limitsOf(link)
	if _, ok := s.Links[link.Index]; !ok {
		s.Links[link.Index] = want
		if err := s.write(); err != nil {
			return err
		}
	}
	for i, have := range want {
		if have != 0 { // else the kernel has no such limit
			want[i] = max(have, size)
		}
	}
	return set(conn, link, want)
}

func (s saved) restore(conn *rtnl.Conn, index int) error {
	link, err := conn.LinkByIndex(index)
	if err == nil {
		err = set(conn, link, s.Links[index])
	}
	if err != nil && !rtnl.IsGone(err) {
		return err
	}
	delete(s.Links, index)
	return s.write()
}

func (s saved) write() error {
	data, _ := json.Marshal(s) // plain data cannot fail
	return files.Write(savedPath, data, 0o644)
}

func limitsOf(link rtnl.Link) limits {
	return limits{link.Sizes.GSO, link.Sizes.GRO, link.Sizes.GSOIPv4, link.Sizes.GROIPv4}
}

func set(conn *rtnl.Conn, link rtnl.Link, want limits) error {
	if limitsOf(link) == want {
		return nil
	}
	return conn.SetLink(link, rtnl.MaxSizes(rtnl.Sizes{GSO: want[0], GRO: want[1], GSOIPv4: want[2], GROIPv4: want[3]}))
}
