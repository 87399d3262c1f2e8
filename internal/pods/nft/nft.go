// Package nft describes an nftables table as data, writes it, and tells
// whether the kernel still has it.
package nft

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Conn is a netfilter socket that is opened when it is first needed. Closing
// one soon after a deletion takes 15 ms, so an operation shares a single one.
type Conn struct {
	tables *nftables.Conn
	socket *netlink.Conn
}

// Tables returns the nftables client.
func (c *Conn) Tables() (*nftables.Conn, error) {
	if c.tables == nil {
		tables, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(s *netlink.Conn) error {
			c.socket = s
			// A transaction is one message. Without the right to such a buffer,
			// all but the largest still fit.
			_, _ = s.SetWriteBuffer(32<<20), s.SetReadBuffer(32<<20)
			return nil
		}))
		if err != nil {
			return nil, fmt.Errorf("open a netfilter socket: %w", err)
		}
		c.tables = tables
	}
	return c.tables, c.socket.SetDeadline(time.Now().Add(30 * time.Second))
}

// Socket returns the socket itself, which also reaches conntrack.
func (c *Conn) Socket() (*netlink.Conn, error) {
	_, err := c.Tables()
	return c.socket, err
}

// Descriptor returns the socket's descriptor, or -1 if it is not open.
func (c *Conn) Descriptor() int {
	fd := -1
	if c.tables != nil {
		if raw, err := c.socket.SyscallConn(); err == nil {
			_ = raw.Control(func(f uintptr) { fd = int(f) })
		}
	}
	return fd
}

// Close closes the socket. The Conn can be used again.
func (c *Conn) Close() {
	if c.tables != nil {
		_ = c.tables.CloseLasting()
		*c = Conn{}
	}
}

// Commit sends the pending changes as one transaction.
func (c *Conn) Commit() error {
	err := c.tables.Flush()
	if err != nil {
		c.Close() // replies may be left unread
	}
	return err
}

// Find returns the kernel's table of that name and family, or nil. A kernel
// without nftables has none.
func (c *Conn) Find(t *nftables.Table) (*nftables.Table, error) {
	tables, err := c.Tables()
	if err == nil {
		t, err = tables.ListTableOfFamily(t.Name, t.Family)
	}
	switch {
	case err == nil:
		return t, nil
	case slices.ContainsFunc([]error{unix.ENOENT, unix.EINVAL, unix.EOPNOTSUPP, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT},
		func(absent error) bool { return errors.Is(err, absent) }):
		return nil, nil
	}
	return nil, fmt.Errorf("read nftables: %w", err)
}

// Delete deletes a table, and reports whether there was one.
func (c *Conn) Delete(t *nftables.Table, dryRun bool) (bool, error) {
	found, err := c.Find(t)
	if found == nil || dryRun {
		return found != nil, err
	}
	c.tables.DelTable(t)
	if err := c.Commit(); err != nil && !errors.Is(err, unix.ENOENT) {
		return true, fmt.Errorf("delete nftables table %s: %w", t.Name, err)
	}
	return true, nil
}

// Rule is a rule. Its comment must say all that varies in it, since that is
// what Matches compares.
type Rule struct {
	Comment string
	Exprs   []expr.Any
}

// NewRule joins the parts of a rule.
func NewRule(comment string, parts ...[]expr.Any) Rule { return Rule{comment, slices.Concat(parts...)} }

// Chain is a chain with its rules.
type Chain struct {
	nftables.Chain
	Rules []Rule
}

// Table is a table with its sets and chains. A chain comes after those that it
// jumps to.
type Table struct {
	*nftables.Table
	Sets   []*nftables.Set
	Chains []Chain
}

// Replace queues the replacement of the whole table, with its sets empty.
func (c *Conn) Replace(t Table) error {
	found, err := c.Find(t.Table)
	if err != nil {
		return err
	}
	tables, err := c.Tables()
	if err != nil {
		return err
	}
	if found != nil {
		// The add keeps the delete from failing if someone else is quicker.
		tables.AddTable(t.Table)
		tables.DelTable(t.Table)
	}
	tables.AddTable(t.Table)
	for _, set := range t.Sets {
		if err := tables.AddSet(set, nil); err != nil {
			return err
		}
	}
	for _, chain := range t.Chains {
		chain.Table = t.Table
		tables.AddChain(&chain.Chain)
		for _, rule := range chain.Rules {
			tables.AddRule(&nftables.Rule{Table: t.Table, Chain: &chain.Chain, Exprs: rule.Exprs,
				UserData: userdata.AppendString(nil, userdata.TypeComment, rule.Comment)})
		}
	}
	return nil
}

// Matches reports whether the kernel has t's chains and rules, and no others.
func (c *Conn) Matches(t Table) (bool, error) {
	if found, err := c.Find(t.Table); found == nil || found.Flags != 0 {
		return false, err
	}
	chains, err := c.tables.ListChainsOfTableFamily(t.Family)
	if err != nil {
		return false, fmt.Errorf("list nftables chains: %w", err)
	}
	chains = slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != t.Name })
	if len(chains) != len(t.Chains) {
		return false, nil
	}
	comments, err := c.comments(t.Table)
	if err != nil {
		c.Close() // replies may be left unread
		return false, fmt.Errorf("list the rules of nftables table %s: %w", t.Name, err)
	}
	for _, want := range t.Chains {
		i := slices.IndexFunc(chains, func(c *nftables.Chain) bool { return c.Name == want.Name })
		if i < 0 || !samePointee(chains[i].Hooknum, want.Hooknum) || !samePointee(chains[i].Priority, want.Priority) ||
			chains[i].Policy != nil && *chains[i].Policy != nftables.ChainPolicyAccept {
			return false, nil
		}
		if !slices.EqualFunc(comments[want.Name], want.Rules, func(have string, want Rule) bool { return have == want.Comment }) {
			return false, nil
		}
	}
	return true, nil
}

// comments returns those of a table's rules, by chain. The library would ask
// once for each chain and decode every expression, a tenth of an ADD's time.
func (c *Conn) comments(t *nftables.Table) (map[string][]string, error) {
	filter, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: unix.NFTA_RULE_TABLE, Data: []byte(t.Name + "\x00")}})
	if err != nil {
		return nil, err
	}
	header := []byte{byte(t.Family), unix.NFNETLINK_V0, 0, 0}
	rules, err := c.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: netlink.Request | netlink.Dump},
		Data:   append(header, filter...),
	})
	if err != nil {
		return nil, err
	}
	comments := map[string][]string{}
	for _, m := range rules {
		attrs, err := netlink.UnmarshalAttributes(m.Data[min(len(header), len(m.Data)):])
		if err != nil {
			return nil, err
		}
		var chain, comment string
		for _, a := range attrs {
			switch a.Type {
			case unix.NFTA_RULE_CHAIN:
				chain = unix.ByteSliceToString(a.Data)
			case unix.NFTA_RULE_USERDATA:
				comment = Comment(a.Data)
			}
		}
		comments[chain] = append(comments[chain], comment)
	}
	return comments, nil
}

func samePointee[T comparable](a, b *T) bool { return a == b || a != nil && b != nil && *a == *b }

// Comment returns the comment in a rule's user data. The library's reader
// panics on data that is cut short, which a foreign rule may have.
func Comment(userData []byte) string {
	for data := userData; len(data) >= 2 && len(data) >= 2+int(data[1]); data = data[2+int(data[1]):] {
		if userdata.Type(data[0]) == userdata.TypeComment {
			return unix.ByteSliceToString(data[2 : 2+int(data[1])])
		}
	}
	return ""
}

// Field is an address in the IP header.
type Field uint32

// The fields, in the header's order.
const (
	Source Field = iota
	Destination
)

// Load copies the field, of like's family, to a register.
func (f Field) Load(like netip.Addr, register uint32) *expr.Payload {
	offset, size := uint32(12), uint32(4)
	if like.Is6() {
		offset, size = 8, 16
	}
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset + uint32(f)*size, Len: size}
}

// In matches if the field is in p. The family must have been matched already.
func (f Field) In(p netip.Prefix) []expr.Any {
	if p.Bits() == 0 {
		return nil
	}
	load := f.Load(p.Addr(), 1)
	match := []expr.Any{load}
	if !p.IsSingleIP() {
		match = append(match, &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: load.Len,
			Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen()), Xor: make([]byte, load.Len)})
	}
	return append(match, &expr.Cmp{Register: 1, Data: p.Masked().Addr().AsSlice()})
}

// Meta matches a packet's property.
func Meta(key expr.MetaKey, value ...byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

// Verdict ends a rule.
func Verdict(kind expr.VerdictKind) []expr.Any { return []expr.Any{&expr.Verdict{Kind: kind}} }
