// Package sysctl reads and writes the settings below /proc/sys/net, by names such
// as "ipv4/ip_forward". They are those of the calling thread's network namespace.
package sysctl

import (
	"fmt"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/kernel/files"
)

const (
	root = "/proc/sys/net/"
	// A container's own root is read-only, so the DaemonSet mounts a writable one
	// here. Either shows the namespace of the thread that looks.
	writableRoot = "/host/proc/sys/net/"

	maxValue = 64 << 10
)

// IPv4 names an IPv4 setting of a link, of "all" or of "default".
func IPv4(link, key string) string { return "ipv4/conf/" + link + "/" + key }

// IPv6 names an IPv6 setting of a link, of "all" or of "default".
func IPv6(link, key string) string { return "ipv6/conf/" + link + "/" + key }

// Get returns a setting. The error wraps fs.ErrNotExist if there is none.
func Get(name string) (string, error) {
	data, err := files.Read(root+name, maxValue)
	return strings.TrimSpace(string(data)), err
}

// List returns the names in a directory such as "ipv6/conf". A missing one is empty.
func List(dir string) ([]string, error) { return files.Names(root + dir) }

// Ensure writes value unless the setting has it already.
func Ensure(name, value string) (changed bool, err error) {
	have, err := Get(name)
	if err != nil || have == value {
		return false, err
	}
	err = set(name, value)
	return err == nil, err
}

// EnsureIfPresent is Ensure for a setting that goes with its link, or with IPv6.
func EnsureIfPresent(name, value string) (changed bool, err error) {
	changed, err = Ensure(name, value)
	return changed, unlessMissing(err)
}

// SetIfPresent writes without reading first, which halves the cost of a setting
// that is known to differ. Each lookup slows with the number of namespaces.
func SetIfPresent(name, value string) error { return unlessMissing(set(name, value)) }

func unlessMissing(err error) error {
	if files.Missing(err) {
		return nil
	}
	return err
}

func set(name, value string) error {
	err := files.WriteInPlace(root+name, 0, []byte(value))
	if unlessMissing(err) != nil && files.Exists(writableRoot+"core") {
		err = files.WriteInPlace(writableRoot+name, 0, []byte(value))
	}
	if err != nil {
		return fmt.Errorf("setting net/%s to %s: %w", name, value, err)
	}
	return nil
}

// StrictRP reports whether a link drops IPv4 packets whose answer would leave by another.
func StrictRP(link string) bool {
	all, _ := Get(IPv4("all", "rp_filter"))
	own, _ := Get(IPv4(link, "rp_filter"))
	return max(all, own) == "1"
}

// ForwardIPv6 turns IPv6 forwarding on. That would at once remove the routes that
// routers advertised, so links that accept them are first told to go on doing so.
// The pods' bridge and veths are left out: no pod may become the node's router.
// The error wraps fs.ErrNotExist if the kernel has IPv6 turned off.
func ForwardIPv6(bridge string) (changed bool, err error) {
	forwarding := IPv6("all", "forwarding")
	if now, err := Get(forwarding); err != nil || now != "0" {
		return false, err
	}
	links, err := List("ipv6/conf")
	if err != nil {
		return false, err
	}
	notUplink := func(link string) bool {
		return link == "all" || link == "default" || link == "lo" || link == bridge || isContainerVeth(link)
	}
	if err := KeepAdvertisements(slices.DeleteFunc(links, notUplink)); err != nil {
		return false, err
	}
	return Ensure(forwarding, "1")
}

// KeepAdvertisements has those links that take router advertisements do so with forwarding on too.
func KeepAdvertisements(links []string) error {
	for _, link := range links {
		if now, _ := Get(IPv6(link, "accept_ra")); now != "1" {
			continue
		}
		if err := SetIfPresent(IPv6(link, "accept_ra"), "2"); err != nil {
			return err
		}
	}
	return nil
}

// isContainerVeth knows the names that k3snet, the bridge plugin and Docker make.
// A node that is itself a container may have an uplink called veth0.
func isContainerVeth(name string) bool {
	hash, ok := strings.CutPrefix(name, "veth")
	return ok && len(hash) >= 7 && strings.Trim(hash, "0123456789abcdef") == ""
}
