package main

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"
)

const stateDir = "/var/lib/cni/flannel"

func plugin() {
	skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: del}, version.All, "stand-in for flannel's CNI plugin")
}

// add turns subnet.env into a configuration for bridge and host-local, saves it
// for del and runs it.
func add(args *skel.CmdArgs) error {
	var conf struct {
		Name, CNIVersion string
		Delegate         map[string]any
	}
	if err := json.Unmarshal(args.StdinData, &conf); err != nil {
		return err
	}
	text, err := os.ReadFile(subnetFile)
	if err != nil {
		return err
	}
	d := conf.Delegate
	var ranges, routes []any
	for _, line := range strings.Fields(string(text)) {
		switch key, value, _ := strings.Cut(line, "="); key {
		case "FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK":
			routes = append(routes, map[string]any{"dst": value})
		case "FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET":
			ranges = append(ranges, []any{map[string]any{"subnet": netip.MustParsePrefix(value).Masked()}})
		case "FLANNEL_MTU":
			if d["mtu"], err = strconv.Atoi(value); err != nil {
				return err
			}
		case "FLANNEL_IPMASQ":
			d["ipMasq"] = value != "true"
		}
	}
	d["name"], d["cniVersion"], d["type"], d["isGateway"] = conf.Name, conf.CNIVersion, "bridge", true
	d["ipam"] = map[string]any{"type": "host-local", "ranges": ranges, "routes": routes}
	saved, err := json.Marshal(d)
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(stateDir, 0o700), os.WriteFile(filepath.Join(stateDir, args.ContainerID), saved, 0o600)); err != nil {
		return err
	}
	result, err := invoke.DelegateAdd(context.Background(), "bridge", saved, nil)
	if err != nil {
		return err
	}
	return result.Print()
}

// del replays the saved configuration, and does nothing without one.
func del(args *skel.CmdArgs) error {
	path := filepath.Join(stateDir, args.ContainerID)
	saved, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var conf struct{ Type string }
	if err := errors.Join(err, json.Unmarshal(saved, &conf)); err != nil {
		return err
	}
	if err := invoke.DelegateDel(context.Background(), conf.Type, saved, nil); err != nil {
		return err
	}
	return os.RemoveAll(path)
}
