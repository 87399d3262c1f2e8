// Package flannel finds and removes what flannel's plugin chain made for one
// pod: portmap's rules, bandwidth's IFB device and flannel's own state file.
// containerd sends DEL to the conflist of the day, so after a takeover that
// falls to k3snet.
package flannel

import (
	"crypto/sha512"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/iptables"
	"k3snet.io/k3snet/internal/pods/nft"
	"k3snet.io/k3snet/internal/pods/state"
)

const (
	// Network is the name of flannel's network, and of k3snet's.
	Network = "cbr0"
	// StateDir holds a file for each pod that flannel's plugin would delete.
	StateDir = "/var/lib/cni/flannel"
	cacheDir = "/var/lib/cni/results"
)

// Pod is a container ID.
type Pod string

// Pods lists the pods that have a state file.
func Pods() []Pod {
	names, _ := state.Names(StateDir)
	pods := make([]Pod, len(names))
	for i, name := range names {
		pods[i] = Pod(name)
	}
	return pods
}

// An ID from a lease file can hold anything.
func (p Pod) safe() bool { return p != "" && p[0] != '.' && filepath.Base(string(p)) == string(p) }

// HasState reports whether the pod has a state file.
func (p Pod) HasState() bool { return p.safe() && state.Exists(StateDir+"/"+string(p)) }

// RemoveState deletes the state file.
func (p Pod) RemoveState() error {
	if !p.safe() {
		return nil
	}
	return state.Remove(StateDir + "/" + string(p))
}

// Delegate writes a state file that has flannel's plugin run ours at DEL.
func (p Pod) Delegate() error {
	if !p.safe() {
		return nil
	}
	return state.Write(StateDir+"/"+string(p), []byte(`{"cniVersion":"1.0.0","name":"cbr0","type":"k3snet"}`))
}

func (p Pod) hash() string {
	sum := sha512.Sum512([]byte(Network + string(p)))
	return hex.EncodeToString(sum[:12])
}

// IFB returns the name of the device that the bandwidth plugin makes.
func (p Pod) IFB() string { return "bwp" + p.hash()[:12] }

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
	if name := Network + "-" + string(p) + "-" + ifName; Pod(name).safe() {
		if data, err := state.Read(cacheDir + "/" + name); err == nil && json.Unmarshal(data, &c) != nil {
			return Cached{}
		}
	}
	return c
}

// Remove deletes the pod's rules, IFB and state file. Legacy iptables can only
// be reached by running it, which is done only if known says that the pod is
// flannel's.
func (p Pod) Remove(links *rtnl.Conn, conn *nft.Conn, known bool) error {
	// portmap's chain, and the one that bridge makes when it masquerades.
	chains := []string{"CNI-DN-" + p.hash()[:21], "CNI-" + p.hash()}
	var errs []error
	for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
		errs = append(errs, p.removeRules(conn, family), removeChains(conn, family, chains))
		if ipv6 := family == nftables.TableFamilyIPv6; known && iptables.HasLegacyNAT(ipv6) {
			errs = append(errs, removeLegacyChains(ipv6, chains))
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

// removeRules undoes portmap's nftables backend.
func (p Pod) removeRules(conn *nft.Conn, family nftables.TableFamily) error {
	table := &nftables.Table{Family: family, Name: "cni_hostport"}
	if found, err := conn.Find(table); found == nil {
		return err
	}
	if err := queueRules(conn, table, []string{"hostports", "hostip_hostports", "masquerading"},
		func(r *nftables.Rule) bool { return nft.Comment(r.UserData) == string(p) }); err != nil {
		return err
	}
	return conn.Commit()
}

// removeChains undoes iptables-nft. Deleting over netlink leaves nothing in the
// table that iptables could not read.
func removeChains(conn *nft.Conn, family nftables.TableFamily, names []string) error {
	table := &nftables.Table{Family: family, Name: "nat"}
	if found, err := conn.Find(table); found == nil {
		return err
	}
	tables, err := conn.Tables()
	if err != nil {
		return err
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		_, err := tables.ListChain(table, name)
		return err != nil
	})
	if len(names) == 0 {
		return nil
	}
	if err := queueRules(conn, table, []string{"CNI-HOSTPORT-DNAT", "POSTROUTING"}, func(r *nftables.Rule) bool {
		return slices.ContainsFunc(r.Exprs, func(e expr.Any) bool {
			verdict, ok := e.(*expr.Verdict)
			return ok && slices.Contains(names, verdict.Chain)
		})
	}); err != nil {
		return err
	}
	for _, name := range names {
		chain := &nftables.Chain{Table: table, Name: name}
		tables.FlushChain(chain)
		tables.DelChain(chain)
	}
	return conn.Commit()
}

// queueRules queues the deletion of the chosen rules.
func queueRules(conn *nft.Conn, table *nftables.Table, chains []string, chosen func(*nftables.Rule) bool) error {
	tables, err := conn.Tables()
	if err != nil {
		return err
	}
	for _, chain := range chains {
		rules, err := tables.GetRules(table, &nftables.Chain{Name: chain})
		for _, rule := range rules {
			if chosen(rule) {
				err = errors.Join(err, tables.DelRule(rule))
			}
		}
		if err != nil {
			conn.Close()
			return fmt.Errorf("chain %s of table %s: %w", chain, table.Name, err)
		}
	}
	return nil
}

func removeLegacyChains(ipv6 bool, names []string) error {
	tool := iptables.Tool{Flavour: iptables.Legacy, IPv6: ipv6}
	saved, err := tool.Save()
	if errors.Is(err, iptables.ErrNotInstalled) {
		return nil // then portmap cannot have used it
	} else if err != nil {
		return err
	}
	script := iptables.Script{}
	script.DeleteChains(saved, func(chain string) bool { return slices.Contains(names, chain) })
	return tool.Restore(script)
}
