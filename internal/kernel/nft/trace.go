package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Trace has the kernel report each later verdict on the packet, until it enters a tunnel or another namespace.
func Trace() Exprs {
	return append(Exprs{&expr.Immediate{Register: first, Data: []byte{1}}}, SetMeta(expr.MetaKeyNFTRACE)...)
}

// Overwrite puts data in a frame, in the family Netdev. It mends no checksum.
func Overwrite(offset uint32, data []byte) (exprs Exprs) {
	for piece := range slices.Chunk(data, unix.NFT_REG_SIZE) {
		size := uint32(len(piece))
		exprs = append(exprs, &expr.Immediate{Register: first, Data: piece}, &expr.Payload{
			OperationType: expr.PayloadWrite, SourceRegister: first, Base: expr.PayloadBaseLLHeader, Offset: offset, Len: size,
		})
		offset += size
	}
	return exprs
}

// Queue is the verdict that hands a packet to a program.
var Queue = Verdict{Kind: expr.VerdictQueue, given: true}

// Traced is a verdict on a traced packet.
type Traced struct {
	// Packet tells packets apart. It changes when one comes in by another link.
	Packet uint32
	Table  TableID
	Chain  string
	// Handle is the rule's, or zero at the end of a chain.
	Handle  uint64
	Verdict Verdict
	// The links, and the start of each header, come with the first verdict under each base chain.
	In, Out            int
	Network, Transport []byte
}

// Tracer receives the verdicts on all traced packets, whoever has asked for them.
type Tracer struct {
	socket   *netlink.Conn
	receiver kernel.Receiver
}

// OpenTracer returns one in which verdicts queue up from now on.
func OpenTracer() (*Tracer, error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTRACE - 1)})
	if err != nil {
		return nil, fmt.Errorf("listening to nftables' traces: %w", err)
	}
	_ = socket.SetReadBuffer(receiveBuffer) // Drain tells if it was too small
	return &Tracer{socket: socket}, nil
}

// Close closes the socket.
func (t *Tracer) Close() { _ = t.socket.Close() }

// Drain hands over the verdicts that have come, and waits for none.
func (t *Tracer) Drain(each func(Traced)) error {
	for {
		messages, err := t.receiver.Receive(t.socket)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case errors.Is(err, unix.ENOBUFS):
			return fmt.Errorf("some rule on this node traces more packets than can be read; remove its nftrace or TRACE: %w", err)
		case err != nil:
			return err
		}
		for _, m := range messages {
			if m.Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_TRACE && len(m.Data) >= headerSize {
				each(parseTraced(m.Data))
			}
		}
	}
}

func parseTraced(body []byte) Traced {
	t := Traced{Table: TableID{Family: Family(body[0])}}
	for kind, value := range kernel.Attributes(body, headerSize) {
		switch kind {
		case unix.NFTA_TRACE_ID:
			t.Packet = number(value)
		case unix.NFTA_TRACE_TABLE:
			t.Table.Name = text(value)
		case unix.NFTA_TRACE_CHAIN:
			t.Chain = text(value)
		case unix.NFTA_TRACE_RULE_HANDLE:
			t.Handle = number64(value)
		case unix.NFTA_TRACE_VERDICT:
			t.Verdict = verdictOf(attribute(value, unix.NFTA_VERDICT_CODE), text(attribute(value, unix.NFTA_VERDICT_CHAIN)))
		case unix.NFTA_TRACE_POLICY:
			t.Verdict = verdictOf(value, "")
		case unix.NFTA_TRACE_IIF:
			t.In = int(number(value))
		case unix.NFTA_TRACE_OIF:
			t.Out = int(number(value))
		case unix.NFTA_TRACE_NETWORK_HEADER:
			t.Network = slices.Clone(value)
		case unix.NFTA_TRACE_TRANSPORT_HEADER:
			t.Transport = slices.Clone(value)
		}
	}
	return t
}

func verdictOf(code []byte, chain string) Verdict {
	kind := int32(number(code))
	if kind > 0 {
		kind &= 0xff // the rest is a queue's number, or an error's
	}
	return Verdict{expr.VerdictKind(kind), chain, true}
}

// Has reports whether that is the rule's handle.
func (r ListedRule) Has(handle uint64) bool { return r.handle == handle }

// does reports whether the rule has one of these expressions, or of these targets of iptables.
func (r ListedRule) does(names ...string) bool {
	target, _ := r.last("target")
	return slices.ContainsFunc(names, func(name string) bool {
		_, found := r.last(name)
		return found || text(attribute(target, unix.NFTA_TARGET_NAME)) == name
	})
}

// Rejects reports whether the rule answers what it drops.
func (r ListedRule) Rejects() bool { return r.does("reject", "REJECT") }

// Translates reports whether the rule does NAT.
func (r ListedRule) Translates() bool {
	return r.does("nat", "masq", "redir", "DNAT", "SNAT", "MASQUERADE", "REDIRECT", "NETMAP")
}

// tableOwner is NFT_TABLE_F_OWNER.
const tableOwner = 2

// Hold writes a new table, which the kernel deletes when c is closed or its process dies.
// Before Linux 5.12 the table is an ordinary one, and stays.
func (c *Conn) Hold(t Table) error {
	err := c.createHeld(t.ID)
	held := err == nil
	if !held && !isAbsent(err) {
		return fmt.Errorf("creating nftables table %s: %w", t.ID, err)
	}
	return c.transact(t.ID, edit{addTable: !held, addSets: t.Sets, addChains: t.Chains, writeChains: t.Chains}.queue)
}

// createHeld goes past the library, which gives a table no flags.
func (c *Conn) createHeld(id TableID) error {
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		name(tableAttribute, id.Name), {Type: unix.NFTA_TABLE_FLAGS, Data: binary.BigEndian.AppendUint32(nil, tableOwner)},
	})
	if err = errors.Join(err, c.open()); err != nil {
		return err
	}
	bracket := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}
	}
	create := netlink.Message{
		Header: netlink.Header{
			Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Excl,
		},
		Data: append([]byte{byte(id.Family), unix.NFNETLINK_V0, 0, 0}, attributes...),
	}
	batch := []netlink.Message{bracket(unix.NFNL_MSG_BATCH_BEGIN), create, bracket(unix.NFNL_MSG_BATCH_END)}
	if _, err := c.socket.SendMessages(batch); err != nil {
		return err
	}
	_, err = c.receive(true, func(netlink.Message) {})
	return err
}

// Unheld lists the tables that no running program holds.
func (c *Conn) Unheld() ([]TableID, error) {
	ids, err := list(c, question(unix.NFT_MSG_GETTABLE, netlink.Dump, TableID{}), func(m netlink.Message) TableID {
		if number(attribute(m.Data[headerSize:], unix.NFTA_TABLE_FLAGS))&tableOwner != 0 {
			return TableID{}
		}
		return tableOf(m)
	})
	return slices.DeleteFunc(ids, func(id TableID) bool { return id == TableID{} }), err
}
