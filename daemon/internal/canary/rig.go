// Package canary checks with real packets that the node forwards its pods' traffic.
//
// A probe is a TCP SYN from or to a pod address that no pod has. It arrives on the bridge
// or a tunnel as a pod's packet does, and crosses routing and the host's rules. Then a
// chain of ours counts and drops it, so it reaches nobody and leaves no connection.
package canary

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

const (
	// slots is the most probes in a round. Each has a sequence number and a counter of its own.
	slots         = 16
	firstSequence = 'k'<<24 | '3'<<16 | 's'<<8
)

var tableID = nft.TableID{Family: nft.Inet, Name: layout.ProbeTable}

// table has chains of type nat, which see only a connection's first packet and so cost the others nothing.
func table() nft.Table {
	isTCP, fromProbePort := nft.Protocol.Is(unix.IPPROTO_TCP), nft.Transport(0, 2).Is(nft.Port(layout.ProbePort)...)
	caught := nft.Chain{Name: "caught"}
	for slot := range uint32(slots) {
		sequence := nft.Transport(4, 4).Is(binary.BigEndian.AppendUint32(nil, firstSequence+slot)...)
		caught.Rules = append(caught.Rules, nft.NewRule(counter(int(slot)), isTCP, sequence, nft.Count(), nft.Then(nft.Drop)))
	}
	catch := func(name string, hook nft.Hook, matches ...nft.Exprs) nft.Chain {
		const beforeAllNAT = -199
		c := nft.Chain{Name: name, Base: nft.Base{Type: nft.NAT, Hook: hook, Priority: beforeAllNAT}}
		for _, match := range matches {
			c.Rules = append(c.Rules, nft.NewRule("", isTCP, fromProbePort, match, nft.Then(nft.Goto(caught.Name))))
		}
		return c
	}
	lastHop := func(f inet.Family) nft.Exprs {
		return slices.Concat(nft.IsFamily(f), nft.Network([2]uint32{8, 7}[f], 1).Is(controlTTL))
	}
	return nft.Table{ID: tableID, Chains: []nft.Chain{
		caught,
		catch("prerouting", nft.Prerouting, lastHop(inet.IPv4), lastHop(inet.IPv6)),
		catch("input", nft.Input, nil), // the host may hand its pods' connections to a proxy
		catch("postrouting", nft.Postrouting, nil),
	}}
}

func counter(slot int) string { return "probe " + strconv.Itoa(slot) }

// Rig keeps the link that probes are sent from, and the table that catches them.
type Rig struct {
	// link is the link's index, or zero while there can be no probes.
	link   atomic.Int64
	warned bool
}

// Apply reports no fault: the pods need none of this.
func (r *Rig) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if !audit {
		return o
	}
	var index int
	var err error
	if p.Network.Pods.Firewall == string(config.FirewallIPTables) {
		_, err = loop.Remove(ctx, r)
		err = errors.Join(errors.New("the firewall mode is iptables"), err)
	} else {
		index, err = ensureRig()
	}
	r.link.Store(int64(index))
	if err != nil && !r.warned {
		r.warned = true
		logUnchecked(err)
	}
	return o
}

func logUnchecked(why error) { slog.Info("the forwarding of pod traffic is not probed", "reason", why) }

func ensureRig() (index int, _ error) {
	var rules nft.Conn
	defer rules.Close()
	if _, err := rules.Ensure(table()); err != nil {
		return 0, err
	}
	conn, err := rtnl.Dial()
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	link, err := conn.LinkByName(layout.ProbeLink)
	if rtnl.IsGone(err) {
		// Any kind would do, and this is the one that every node has. It never gets a port or an address.
		if err := conn.CreateLink(layout.ProbeLink, "bridge", rtnl.MAC(inet.MAC{2, 'k', '3', 's', 'n', 0})); err != nil {
			return 0, fmt.Errorf("creating %s: %w", layout.ProbeLink, err)
		}
		link, err = conn.LinkByName(layout.ProbeLink)
	}
	if err == nil && !link.Up {
		_ = conn.SetLink(link, rtnl.NoLinkLocal()) // fails where there is no IPv6
		err = conn.SetLink(link, rtnl.Up(true))
	}
	if err != nil {
		return 0, err
	}
	return link.Index, nil
}

// Stop ends the probes.
func (r *Rig) Stop() { r.link.Store(0) }

// Owned lists the link, which takes its filters along, and the table.
func (*Rig) Owned(context.Context) ([]kernel.Item, error) {
	var rules nft.Conn
	defer rules.Close()
	items, tableErr := rules.Owned(tableID)
	conn, err := rtnl.Dial()
	if err != nil {
		return items, errors.Join(tableErr, err)
	}
	defer conn.Close()
	link, err := conn.LinkByName(layout.ProbeLink)
	if rtnl.IsGone(err) {
		return items, tableErr
	} else if err != nil {
		return items, errors.Join(tableErr, err)
	}
	return slices.Insert(items, 0, rtnl.Item("link "+link.Name, func(c *rtnl.Conn) error { return c.DeleteLink(link) })), tableErr
}
