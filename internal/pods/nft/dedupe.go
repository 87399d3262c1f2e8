package nft

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// DedupeTable names the table of EnsureDedupe.
func DedupeTable(bridge string) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyBridge, Name: "k3snet-dedupe-" + bridge}
}

// EnsureDedupe drops the second copy of a packet between two pods. A promiscuous
// bridge forwards a translated packet to its port and also hands it to the
// node, which routes it to the same port.
func (c *Conn) EnsureDedupe(bridge string, mac net.HardwareAddr, gateways []netip.Prefix) (changed bool, err error) {
	chain := Chain{Chain: nftables.Chain{Name: "output", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityFilter}}
	for _, gateway := range gateways {
		a, protocol := gateway.Addr(), uint16(unix.ETH_P_IP)
		if a.Is6() {
			protocol = unix.ETH_P_IPV6
		}
		routed := append([]expr.Any{
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseLLHeader, Offset: 6, Len: 6},
			&expr.Cmp{Register: 1, Data: mac},
		}, Meta(expr.MetaKeyPROTOCOL, binary.BigEndian.AppendUint16(nil, protocol)...)...)
		chain.Rules = append(chain.Rules,
			NewRule(fmt.Sprintf("sent by the gateway %s at %s", a, mac), routed, Source.In(netip.PrefixFrom(a, a.BitLen())), Verdict(expr.VerdictAccept)),
			NewRule(fmt.Sprintf("routed copy from %s", gateway.Masked()), routed, Source.In(gateway), Verdict(expr.VerdictDrop)))
	}
	table := Table{Table: DedupeTable(bridge), Chains: []Chain{chain}}
	if ok, err := c.Matches(table); ok || err != nil {
		return false, err
	}
	if err = c.Replace(table); err == nil {
		err = c.Commit()
	}
	if err != nil {
		return false, fmt.Errorf("hairpin mode promiscuous-bridge needs the nftables bridge family; hairpin-veth does not: %w", err)
	}
	return true, nil
}
