package firewall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/ipset"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/pkg/config"
)

// ChooseMode fails if the host cannot do the mode asked for. It changes nothing.
func (f *Firewall) ChooseMode(ctx context.Context) error {
	var conn nft.Conn
	defer conn.Close()
	return f.chooseMode(ctx, &conn, conn.Try)
}

func (f *Firewall) chooseMode(ctx context.Context, conn *nft.Conn, try func(nft.Table) error) (err error) {
	var noNFT, noPorts error
	if !f.usesIPTables() {
		// The kernel takes some 15 ms to undo a trial, so most hosts get only this one.
		if noPorts = try(withHostPorts(sampleTable())); noPorts != nil {
			noNFT = try(sampleTable())
		}
	}
	switch {
	case f.usesIPTables():
	case noNFT == nil:
		f.mode = config.FirewallNFTables
		if noPorts != nil {
			f.flavour, err = xt.Choose(ctx, conn)
			slog.Warn("host ports cannot be in nftables, and need iptables", "error", errors.Join(noPorts, err))
		}
		return nil
	case f.mode == config.FirewallNFTables:
		return fmt.Errorf("firewall mode nftables cannot work here: %w; load what is missing, or use mode iptables", noNFT)
	default:
		slog.Warn("falling back to firewall mode iptables", "error", noNFT)
	}
	f.mode = config.FirewallIPTables
	f.flavour, err = xt.Choose(ctx, conn)
	if err == nil {
		_, err = xt.Tool{Flavour: f.flavour}.Program(ctx)
	}
	if err == nil {
		err = ipset.Supported()
	}
	if err != nil {
		return fmt.Errorf("firewall mode iptables cannot work here: %w", errors.Join(err, noNFT))
	}
	return nil
}

func withHostPorts(t nft.Table) nft.Table {
	ports := hostport.Sample()
	for _, chain := range t.Chains {
		chain.Name = "node-" + chain.Name // both have some of the same name
		ports.Chains = append(ports.Chains, chain)
	}
	ports.Sets = append(ports.Sets, t.Sets...)
	return ports
}

// sampleTable has the rules of a node with the default settings.
func sampleTable() nft.Table {
	address := inet.PairOf(netip.MustParseAddr("192.0.2.1"))
	rs := ruleset.Build(ruleset.Subject{
		Config: new(config.Default()), PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/24")},
		Local: address, Public: address, VXLAN: [2]bool{inet.IPv4: true},
	})
	table := nft.Table{ID: tableID, Chains: nftChains(rs)}
	for _, id := range setsOf(rs.Families) {
		table.Sets = append(table.Sets, nftSet(id))
	}
	return table
}
