// Package leftovers finds and removes what flannel's plugin chain made for one
// pod: portmap's rules, bandwidth's IFB device and flannel's own state file.
// containerd sends DEL to the conflist of the day, so after a takeover that
// falls to k3snet.
package leftovers

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout"
)

// cacheDir is libcni's.
const cacheDir = "/var/lib/cni/results"

// Pod is a container ID.
type Pod string

// Pods lists the pods that have a state file.
func Pods() []Pod {
	names, _ := files.Names(flannel.StateDir)
	pods := make([]Pod, len(names))
	for i, name := range names {
		pods[i] = Pod(name)
	}
	return pods
}

// An ID from a lease file can hold anything.
func (p Pod) safe() bool { return p != "" && p[0] != '.' && filepath.Base(string(p)) == string(p) }

// HasState reports whether the pod has a state file.
func (p Pod) HasState() bool { return p.safe() && files.Exists(flannel.StateDir+"/"+string(p)) }

// RemoveState deletes the state file.
func (p Pod) RemoveState() error {
	if !p.safe() {
		return nil
	}
	return files.Remove(flannel.StateDir + "/" + string(p))
}

// Delegate writes a state file that has flannel's plugin run ours at DEL.
func (p Pod) Delegate() error {
	if !p.safe() {
		return nil
	}
	return files.Write(flannel.StateDir+"/"+string(p), []byte(`{"cniVersion":"1.0.0","name":"cbr0","type":"k3snet"}`), 0o600)
}

// IFB returns the name of the device that the bandwidth plugin makes.
func (p Pod) IFB() string { return flannel.PodIFB(string(p)) }

// Cached is what the runtime passed to the pod's ADD.
type Cached struct {
	Args           [][2]string `json:"cniArgs"`
	CapabilityArgs struct {
		PortMappings []struct {
			HostPort, ContainerPort uint16
			Protocol, HostIP        string
		}
	}
}

// Cached reads libcni's cache. The result is empty if that is not possible.
func (p Pod) Cached(ifName string) (c Cached) {
	name := layout.Network + "-" + string(p) + "-" + ifName
	if !Pod(name).safe() || !files.ReadJSON(cacheDir+"/"+name, &c) {
		return Cached{}
	}
	return c
}

// Remove deletes the pod's rules, IFB and state file. Legacy iptables can only
// be reached by running it, which is done only if known says that the pod is
// flannel's.
func (p Pod) Remove(ctx context.Context, links *rtnl.Conn, conn *nft.Conn, known bool) error {
	var errs []error
	for _, f := range inet.Families {
		errs = append(errs, p.removeRules(conn, f), p.removeChains(conn, f))
		if known && slices.Contains(xt.LegacyTables(f), "nat") {
			errs = append(errs, p.removeLegacyChains(ctx, f))
		}
	}
	if ifb, err := links.LinkByName(p.IFB()); err == nil && ifb.Kind == "ifb" {
		errs = append(errs, links.DeleteLink(ifb))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("remove what flannel made for container %s: %w", p, err)
	}
	return p.RemoveState()
}

// removeRules undoes portmap's nftables backend, which marks a pod's rules by their comment.
func (p Pod) removeRules(conn *nft.Conn, f inet.Family) error {
	table := nft.TableID{Family: nft.FamilyOf(f), Name: flannel.PortmapTable}
	if exists, err := conn.Exists(table); !exists || p == "" {
		return err
	}
	rules, err := conn.Rules(table, "")
	if err != nil {
		return err
	}
	return conn.Delete(table, slices.DeleteFunc(rules, func(r nft.ListedRule) bool { return r.Comment != string(p) }), nil)
}

// removeChains undoes iptables-nft. Deleting over netlink leaves nothing in the
// table that iptables could not read.
func (p Pod) removeChains(conn *nft.Conn, f inet.Family) error {
	table := xt.NFTTable(f, "nat")
	if exists, err := conn.Exists(table); !exists {
		return err
	}
	chains := slices.DeleteFunc(flannel.PodChains(string(p)), func(chain string) bool {
		return !xt.Tool{Flavour: xt.NFT, Family: f}.MayHave(conn, table.Name, chain)
	})
	if len(chains) == 0 {
		return nil
	}
	var jumps []nft.ListedRule
	for _, parent := range flannel.PodChainParents {
		rules, err := conn.Rules(table, parent)
		if err != nil {
			return err
		}
		for _, r := range rules {
			if slices.Contains(chains, r.Verdict().Chain) {
				jumps = append(jumps, r)
			}
		}
	}
	return conn.Delete(table, jumps, chains)
}

func (p Pod) removeLegacyChains(ctx context.Context, f inet.Family) error {
	tool := xt.Tool{Flavour: xt.Legacy, Family: f}
	saved, err := tool.Save(ctx)
	if errors.Is(err, xt.ErrNotInstalled) {
		return nil // then portmap cannot have used it
	} else if err != nil {
		return err
	}
	script, chains := xt.Script{}, flannel.PodChains(string(p))
	script.DeleteChains(saved, func(chain string) bool { return slices.Contains(chains, chain) })
	return tool.Restore(ctx, script)
}
