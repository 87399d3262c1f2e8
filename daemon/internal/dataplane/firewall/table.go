package firewall

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt/ipset"
	"k3snet.io/k3snet/internal/layout"
)

var tableID = nft.TableID{Family: nft.Inet, Name: layout.DaemonTable}

// Bounds of the set Refused, which anyone on the network can cause to grow.
const (
	refusedSize = 64
	refusedLife = 5 * time.Minute
)

// Table writes the nftables table or, in iptables mode, the ipsets.
type Table struct {
	firewall *Firewall
	conn     nft.Conn
	members  members
	// followed is the network that members hold, and written the last one in the kernel.
	followed, written *plan.Network
	// stands is set while the last write has worked.
	stands atomic.Bool
}

// edits tells what a write had to do.
type edits struct {
	rules, sets bool
	// added and removed are the changes to a pod network that was there before.
	added, removed []netipx.IPRange
}

// Open chooses the mode.
func (t *Table) Open(ctx context.Context, facts *plan.Facts) error {
	err := t.firewall.ChooseMode(ctx)
	facts.Firewall, facts.PortsIn = t.firewall.mode, string(t.firewall.flavour)
	return err
}

// Apply writes only the members of the peers that have changed, unless it audits.
func (t *Table) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, last := p.Network, t.written
	if !n.DevicesKnown {
		return loop.Outcome{Waiting: true} // the rules name them
	}
	if last == nil && !t.firewall.Accept.tried.Load() && t.marksPackets() {
		return loop.Outcome{Waiting: true}
	}
	if t.followed == nil {
		t.members = members{}
	}
	changes := t.members.follow(t.followed, n)
	t.followed = n
	sameRules := last != nil && last.Rules.SameRules(n.Rules)
	audit = audit || !sameRules || !t.stands.Load()

	var did edits
	var err error
	switch {
	case !audit:
		did, err = t.update(n.Rules.Families, changes)
	case t.firewall.usesIPTables():
		did, err = t.ensureIPSets(n.Rules, allMembers(n))
	default:
		did, err = t.ensureTable(n.Rules, allMembers(n))
	}
	stood := t.stands.Swap(err == nil)
	o.Tried(status.Firewall, err, loop.Unready, "")
	if err != nil {
		return o
	}
	t.written = n
	o.RepairedIf(sameRules && (did.rules || did.sets && stood && len(changes) == 0), "firewall")
	if t.firewall.StaleFlows.note(last, n, did, audit) {
		o.Then = append(o.Then, &t.firewall.StaleFlows)
	}
	if !stood {
		o.Then = append(o.Then, &t.firewall.Chains)
	}
	return o
}

// marksPackets reports whether the table is the first release's. Its accept in
// FORWARD needs the marks that the table sets, and so must be replaced first.
func (t *Table) marksPackets() bool {
	rules, _ := t.conn.Rules(tableID, baseChains[ruleset.Forward].Name)
	return slices.ContainsFunc(rules, func(r nft.ListedRule) bool { return strings.HasPrefix(r.Comment, "replies to local pods") })
}

func (t *Table) update(families []inet.Family, changes map[setID]setChange) (did edits, err error) {
	var elements []nft.SetChange
	for id, c := range changes {
		if !slices.Contains(families, id.family) {
			continue
		}
		did.note(id, rangesOf(c.added), rangesOf(c.removed))
		if t.firewall.usesIPTables() {
			err = errors.Join(err, ipset.Update(id.ipset(), c.added, c.removed))
		} else {
			set := nftSet(id)
			elements = append(elements, nft.SetChange{Set: set.Name, Added: set.ElementsOf(c.added), Removed: set.ElementsOf(c.removed)})
		}
	}
	if len(elements) > 0 {
		err = t.conn.Update(tableID, elements...)
	}
	return did, err
}

func (t *Table) ensureIPSets(rs *ruleset.Ruleset, sets map[setID][]netip.Prefix) (did edits, _ error) {
	for _, id := range setsOf(rs.Families) {
		set := ipset.Set{Name: id.ipset(), Family: id.family, Members: sets[id]}
		if id.name == ruleset.Refused {
			set.Size, set.Timeout = refusedSize, refusedLife
		}
		change, err := ipset.Ensure(set)
		if err != nil {
			return did, err
		}
		did.sets = did.sets || change.New
		if !change.New {
			did.note(id, rangesOf(change.Added), rangesOf(change.Removed))
		}
	}
	return did, nil
}

func (t *Table) ensureTable(rs *ruleset.Ruleset, sets map[setID][]netip.Prefix) (did edits, _ error) {
	table, ids := nft.Table{ID: tableID, Chains: nftChains(rs)}, map[string]setID{}
	for _, id := range setsOf(rs.Families) {
		set := nftSet(id)
		set.Elements = set.ElementsOf(sets[id])
		table.Sets, ids[set.Name] = append(table.Sets, set), id
	}
	changes, err := t.conn.Ensure(table)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		err = cmp.Or(t.conn.Try(table), err) // which names the module
	}
	did.rules = changes.Rules
	for _, change := range changes.Sets {
		if !change.New {
			did.note(ids[change.Set], nft.Ranges(change.Added), nft.Ranges(change.Removed))
		}
	}
	return did, err
}

func nftSet(id setID) nft.Set {
	s := nft.Set{Name: id.String(), Key: nft.AddressType(id.family)}
	switch id.name {
	case ruleset.Nodes:
	case ruleset.Refused:
		s.Dynamic, s.Timeout, s.Size = true, refusedLife, refusedSize
	default:
		s.Interval = true
	}
	return s
}

func (e *edits) note(id setID, added, removed []netipx.IPRange) {
	e.sets = e.sets || len(added)+len(removed) > 0
	if id.name == ruleset.Pods {
		e.added, e.removed = append(e.added, added...), append(e.removed, removed...)
	}
}

func rangesOf(prefixes []netip.Prefix) (ranges []netipx.IPRange) {
	for _, p := range prefixes {
		ranges = append(ranges, netipx.RangeOfPrefix(p))
	}
	return ranges
}

// Stop closes the socket. The rules stay.
func (t *Table) Stop() {
	t.conn.Close()
	t.members, t.followed, t.written = nil, nil, nil
	t.stands.Store(false)
}

// Owned lists the table and the ipsets, whatever the mode.
func (*Table) Owned(context.Context) ([]kernel.Item, error) {
	items, err := ownedTable()
	return append(items, ownedIPSets(nil)...), err
}

func ownedTable() ([]kernel.Item, error) {
	return withSocket(func(c *nft.Conn) ([]kernel.Item, error) { return c.Owned(tableID) })
}

func ownedIPSets(except []setID) []kernel.Item {
	var names []string
	for _, id := range setsOf(inet.Families[:]) {
		if !slices.Contains(except, id) {
			names = append(names, id.ipset())
		}
	}
	return ipset.Owned(names...)
}
