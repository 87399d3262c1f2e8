package firewall

import (
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Touched says what a change to the rules may have damaged.
type Touched struct {
	Rules, Forward, HostPorts bool
}

// Classify reads an nftables notification. iptables-nft sends them too.
func (f *Firewall) Classify(m rtnl.Message) (t Touched) {
	if m.Type>>8 != unix.NFNL_SUBSYS_NFTABLES || len(m.Body) < 4 || m.Sender == f.nft.port.Load() && m.Sender != 0 {
		return t
	}
	var chainAttribute uint16
	switch m.Type & 0xff {
	case unix.NFT_MSG_NEWGEN:
		return t
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
		chainAttribute = unix.NFTA_RULE_CHAIN
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
		chainAttribute = unix.NFTA_CHAIN_NAME
	}
	var tableName, chainName string
	for typ, value := range rtnl.Attributes(m.Body, 4) {
		switch typ {
		case 1: // the table, in every kind of message
			tableName = unix.ByteSliceToString(value)
		case chainAttribute:
			chainName = unix.ByteSliceToString(value)
		}
	}
	// kube-proxy rewrites its own chains all the time; they are not our concern.
	concerns := func(c ownChain) bool {
		return tableName == c.table && (chainName == c.name || chainName == c.parent || m.Type&0xff == unix.NFT_MSG_DELTABLE)
	}
	iptablesMode := f.mode == config.FirewallIPTables
	return Touched{
		Rules:   tableName == table.Name || iptablesMode && slices.ContainsFunc(xtChains[:], concerns),
		Forward: concerns(acceptChain),
		HostPorts: strings.HasPrefix(tableName, table.Name+"-") ||
			iptablesMode && chainName != "" && !strings.HasPrefix(chainName, "KUBE-"),
	}
}

type legacyTable struct {
	family inet.Family
	name   string
}

// tableInfo is the kernel's ipt_getinfo: a name, then the offsets of the
// built-in chains, the number of rules and their size.
type tableInfo [84]byte

// PollLegacy notices changes to iptables-legacy, which announces none. It runs
// no command, takes no lock and reads no rule.
func (f *Firewall) PollLegacy() (t Touched) {
	iptablesMode := f.mode == config.FirewallIPTables
	now := map[legacyTable]tableInfo{}
	for _, family := range inet.Families {
		for _, name := range legacyTables(family) {
			if name != acceptChain.table && !iptablesMode {
				continue
			}
			id := legacyTable{family, name}
			if now[id] = readInfo(id); now[id] != f.polled[id] {
				t = Touched{Rules: iptablesMode, HostPorts: iptablesMode, Forward: t.Forward || name == acceptChain.table}
			}
		}
	}
	f.polled = now
	return t
}

func readInfo(t legacyTable) (info tableInfo) {
	copy(info[:31], t.name)
	fd, err := unix.Socket([2]int{unix.AF_INET, unix.AF_INET6}[t.family], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info
	}
	defer func() { _ = unix.Close(fd) }()
	const getInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	size := uint32(len(info))
	level := [2]uintptr{unix.IPPROTO_IP, unix.IPPROTO_IPV6}[t.family]
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), level, getInfo, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info
}
