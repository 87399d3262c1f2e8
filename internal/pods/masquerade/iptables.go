package masquerade

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

const (
	natTable = "nat"
	parent   = "POSTROUTING"
	ourChain = "K3SNET-IPMASQ"
)

func isOurChain(name string) bool { return name == ourChain }

type iptablesBackend struct {
	ctx     context.Context
	conn    *nft.Conn
	flavour xt.Flavour
}

// saved is our chain in one family.
type saved struct {
	tool xt.Tool
	// lines hold the chain, its rules and the jumps to it.
	lines  []xt.Line
	hooked bool
	// pods has the rules by their veths.
	pods map[string][]xt.Spec
}

func (b iptablesBackend) save(f inet.Family) (saved, error) {
	s := saved{tool: xt.Tool{Flavour: b.flavour, Family: f}, pods: map[string][]xt.Spec{}}
	if !s.tool.MayHave(b.conn, natTable, ourChain) {
		return s, nil
	}
	lines, err := s.tool.SaveChains(b.ctx, b.conn, map[string][]string{natTable: {ourChain, parent}})
	if errors.Is(err, xt.ErrNotInstalled) {
		return s, nil // without the program, we cannot have written it
	}
	for _, l := range lines {
		jumps := l.Table == natTable && l.Chain == parent && l.Spec.Target() == ourChain
		if jumps || l.Chain == ourChain {
			s.lines, s.hooked = append(s.lines, l), s.hooked || jumps
		}
		if l.Chain == ourChain && l.Spec.Target() == "MASQUERADE" {
			s.pods[l.Spec.Comment()] = append(s.pods[l.Spec.Comment()], l.Spec)
		}
	}
	return s, err
}

func (b iptablesBackend) add(veth string, addresses []netip.Prefix) error {
	for _, f := range inet.Families {
		if !inet.First(addresses, f).IsValid() {
			continue
		}
		have, err := b.save(f)
		if err != nil {
			return err
		}
		script := xt.Script{}
		if len(have.pods) == 0 {
			script.Add(natTable, ":%s - [0:0]", ourChain) // makes or empties it
			script.Add(natTable, "-A %s -d %s -j RETURN", ourChain, multicast[f])
		}
		if !have.hooked {
			script.Add(natTable, "-A %s -m comment --comment k3snet -j %s", parent, ourChain)
		}
		for _, a := range addresses {
			if inet.FamilyOf(a.Addr()) == f {
				script.Add(natTable, "-A %s -s %s ! -d %s -m comment --comment %s -j MASQUERADE", ourChain, a.Addr(), a.Masked(), veth)
			}
		}
		if err := have.tool.Restore(b.ctx, script); err != nil {
			return err
		}
	}
	return nil
}

// each calls f for the families that have our chain.
func (b iptablesBackend) each(f func(saved) error) (err error) {
	for _, family := range inet.Families {
		have, failed := b.save(family)
		if failed == nil && len(have.lines) > 0 {
			failed = f(have)
		}
		err = errors.Join(err, failed)
	}
	return err
}

func (b iptablesBackend) clear(have saved) error {
	script := xt.Script{}
	script.DeleteChains(have.lines, isOurChain)
	return have.tool.Restore(b.ctx, script)
}

func (b iptablesBackend) remove(veth string) error {
	return b.each(func(have saved) error {
		rules := have.pods[veth]
		if delete(have.pods, veth); len(have.pods) == 0 {
			return b.clear(have)
		}
		script := xt.Script{}
		for _, rule := range rules {
			script.Add(natTable, "-D %s %s", ourChain, rule)
		}
		return have.tool.Restore(b.ctx, script)
	})
}

func (b iptablesBackend) count(veth string) (count int, err error) {
	err = b.each(func(have saved) error {
		if have.hooked {
			count += len(have.pods[veth])
		}
		return nil
	})
	return count, err
}

func (b iptablesBackend) owned() (items []kernel.Item, err error) {
	err = b.each(func(have saved) error {
		items = append(items, kernel.Item{Name: fmt.Sprintf("%s chain %s", have.tool, ourChain), Remove: func() error { return b.clear(have) }})
		return nil
	})
	return items, err
}
