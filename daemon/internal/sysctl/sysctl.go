// Package sysctl reads and writes the settings under /proc/sys/net.
package sysctl

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// hostMount is where the DaemonSet mounts the host's settings, since a
// container's own /proc/sys is read-only.
const hostMount = "/host/proc/sys/net"

func path(name string) string {
	if _, err := os.Stat(hostMount + "/core"); err == nil {
		return filepath.Join(hostMount, name)
	}
	return filepath.Join("/proc/sys/net", name)
}

// Get returns a setting such as "ipv4/ip_forward".
func Get(name string) (string, error) {
	data, err := os.ReadFile(path(name))
	return strings.TrimSpace(string(data)), err
}

// Ensure writes value unless the setting already has it.
func Ensure(name, value string) (changed bool, err error) {
	have, err := Get(name)
	if err != nil || have == value {
		return false, err
	}
	if err := os.WriteFile(path(name), []byte(value), 0o644); err != nil {
		return false, fmt.Errorf("setting net/%s to %s: %w", name, value, err)
	}
	return true, nil
}

// StrictRP reports whether a link drops IPv4 packets whose answer would leave by another.
func StrictRP(link string) bool {
	all, _ := Get("ipv4/conf/all/rp_filter")
	own, _ := Get("ipv4/conf/" + link + "/rp_filter")
	return max(all, own) == "1"
}

// List returns the names in a directory such as "ipv6/conf".
func List(dir string) ([]string, error) {
	f, err := os.Open(path(dir))
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return f.Readdirnames(0)
}
