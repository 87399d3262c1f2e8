package lab

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
)

// The functions here fill a node's tables with entries of other people's.

// AddRoutes gives the node that many routes in table main, from 32.0.0.0/24 up.
func (n *Node) AddRoutes(count int) {
	n.Lab.T.Helper()
	var batch strings.Builder
	for i := range count {
		fmt.Fprintf(&batch, "route add %d.%d.%d.0/24 dev eth0 proto bgp\n", 32+i>>16, byte(i>>8), byte(i))
	}
	_, err := n.Exec(Cmd{Args: []string{"ip", "-batch", "-"}, Stdin: batch.String()})
	n.Lab.Must(err)
}

// AddFlows has conntrack hold that many UDP flows on the node's loopback, for an hour.
// The limit on their number is the machine's: 262,144 with 4 GiB of memory.
func (n *Node) AddFlows(count int) {
	n.Lab.T.Helper()
	n.NFT("table ip flows { chain out { type filter hook output priority 0; ct state new ip daddr 127.1.0.0/16 counter; }; }")
	n.SetSysctl("net/netfilter/nf_conntrack_udp_timeout", "3600")
	n.Must(func() error {
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for i := 0; i < count && err == nil; i++ {
			_, err = conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)}), uint16(9+i>>16)))
		}
		return err
	})
}

// AddServices writes that many Services with iptables-nft, in the shape of kube-proxy's rules.
func (n *Node) AddServices(count int) {
	n.Lab.T.Helper()
	var rules strings.Builder
	rules.WriteString("*nat\n:KUBE-SERVICES -\n:KUBE-MARK-MASQ -\n-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000\n" +
		"-I PREROUTING -j KUBE-SERVICES\n-I OUTPUT -j KUBE-SERVICES\n")
	for i := range count {
		fmt.Fprintf(&rules, `:KUBE-SVC-%[1]d -
:KUBE-SEP-%[1]d -
-A KUBE-SERVICES -d 10.43.%[2]d.%[3]d -p tcp --dport 80 -j KUBE-SVC-%[1]d
-A KUBE-SVC-%[1]d -j KUBE-SEP-%[1]d
-A KUBE-SEP-%[1]d -s 10.42.200.9 -j KUBE-MARK-MASQ
-A KUBE-SEP-%[1]d -p tcp -j DNAT --to-destination 10.42.200.9:80
`, i, byte(i>>8), byte(i))
	}
	_, err := n.Exec(Cmd{Args: []string{"iptables-nft-restore", "--noflush"}, Stdin: rules.String() + "COMMIT\n"})
	n.Lab.Must(err)
}
