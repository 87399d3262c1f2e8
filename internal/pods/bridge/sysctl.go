package bridge

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/pods/state"
)

const (
	sysctlDir = "/proc/sys/net/"
	// A container's own /proc/sys is read-only, so the DaemonSet mounts the
	// host's here.
	hostSysctlDir = "/host/proc/sys/net/"
)

func conf4(name, key string) string { return "ipv4/conf/" + name + "/" + key }
func conf6(name, key string) string { return "ipv6/conf/" + name + "/" + key }

// Sysctl reads a setting below net/. It is empty if there is no such setting.
func Sysctl(key string) string {
	data, _ := state.Read(sysctlDir + key)
	return strings.TrimSpace(string(data))
}

// SetSysctl changes a setting below net/ if it exists and differs.
func SetSysctl(key, value string) (changed bool, err error) {
	if now := Sysctl(key); now == value || now == "" {
		return false, nil
	}
	return true, writeSysctl(key, value)
}

func writeSysctl(key, value string) error {
	err := state.Put(sysctlDir+key, 0, []byte(value))
	if errors.Is(err, unix.EROFS) && state.Exists(hostSysctlDir) {
		err = state.Put(hostSysctlDir+key, 0, []byte(value))
	}
	if err != nil && !state.Missing(err) {
		return fmt.Errorf("set sysctl to %s: %w", value, err)
	}
	return nil
}

// RouteLocalnet is the setting that lets 127.0.0.0/8 be routed over a link.
func RouteLocalnet(name string) string { return conf4(name, "route_localnet") }

// HasBridgeNetfilter reports whether the br_netfilter module is loaded.
func HasBridgeNetfilter() bool { return state.Exists(sysctlDir + "bridge/bridge-nf-call-iptables") }

// EnableForwarding turns on forwarding for a's family, unless the bridge has it.
func EnableForwarding(bridge Link, a netip.Addr) error {
	if a.Is4() && bridge.forwards4 || a.Is6() && bridge.forwards6 {
		return nil
	}
	if a.Is4() {
		_, err := SetSysctl("ipv4/ip_forward", "1")
		return err
	}
	if Sysctl(conf6("all", "forwarding")) != "0" {
		return nil
	}
	// Forwarding purges the routes learnt from router advertisements, except
	// on links whose accept_ra is 2.
	names, err := state.Names(sysctlDir + "ipv6/conf")
	if err != nil {
		return err
	}
	for _, name := range names {
		key := conf6(name, "accept_ra")
		if name == "all" || name == "default" || name == "lo" || IsPodName(name) || Sysctl(key) != "1" {
			continue
		}
		if err := writeSysctl(key, "2"); err != nil {
			return err
		}
	}
	return writeSysctl(conf6("all", "forwarding"), "1")
}
