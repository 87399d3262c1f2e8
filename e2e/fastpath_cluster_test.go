package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// TestClusterFastPath has the shipped container load the programs, and the real
// kube-proxy make the NAT that they copy.
func TestClusterFastPath(t *testing.T) {
	for _, proxy := range []string{"iptables", "nftables"} {
		t.Run(proxy, func(t *testing.T) {
			c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 2, Stack: lab.Dual, ProxyMode: proxy})
			s := newClusterScene(c)
			c.Install("config.fastPath=true")
			s.wait()
			for _, n := range c.Nodes {
				n.WaitFastPath(2)
			}
			s.checkTraffic()

			var conns []*lab.Conn
			for _, f := range c.Families() {
				for i, path := range []string{"local", "vxlan"} {
					conn, err := s.clients[0].Connect(s.services[i].IP(f), lab.Port)
					c.Must(err)
					fastCarries(c.Nodes[0], 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets(path))
					c.Must(conn.Echo(4 << 20))
					conns = append(conns, conn)
				}
			}
			if proxy != "iptables" {
				return
			}
			// This mode drops invalid packets, and the new daemon has no right to BPF.
			c.Install()
			for _, n := range c.Nodes {
				wantConntrackSettings(n, "0 0")
			}
			for _, conn := range conns {
				c.Must(conn.Echo(1 << 20))
			}
		})
	}
}
