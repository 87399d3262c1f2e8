package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// manyPeers is the size of the large nodes file. CI's is past each point at
// which a batch, a message or a socket buffer overflows.
func manyPeers(t *testing.T) int { return envNumber(t, "K3SNET_PEERS", 6000) }

func TestManyPeersFromANodesFile(t *testing.T) {
	t.Parallel()
	count := manyPeers(t)
	// Every other /26, so that no two intervals touch.
	podCIDR := func(i int) string {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 9), byte(i >> 1), byte(i << 7)}), 26).String()
	}
	l := lab.New(t, lab.Options{NoDaemon: true})
	first := l.AddNode(lab.NodeOptions{PodCIDRs: []string{podCIDR(0)}, NoDaemon: true})
	last := l.AddNode(lab.NodeOptions{PodCIDRs: []string{podCIDR(count - 1)}, NoDaemon: true})
	n := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.250.0.0/24"}, NoDaemon: true})
	first.StartDaemon()
	last.StartDaemon()

	want := map[string]bool{"10.250.0.0/24": true}
	var file strings.Builder
	entry := func(name string, addr netip.Addr, cidr string) {
		fmt.Fprintf(&file, "- {name: %s, addresses: [%s], podCIDRs: [%s]}\n", name, addr, cidr)
		want[cidr] = true
	}
	file.WriteString("nodes:\n")
	for _, node := range l.Nodes {
		entry(node.Name, node.IP(lab.V4), node.PodCIDRs[0].String())
	}
	addr := netip.MustParseAddr("172.16.0.0")
	for i := 1; i < count-1; i++ {
		addr = addr.Next()
		entry(fmt.Sprint("p", i), addr, podCIDR(i))
	}
	path := l.Dir + "/many.yaml"
	write := func() {
		l.Must(os.WriteFile(path+".new", []byte(file.String()), 0o644))
		l.Must(os.Rename(path+".new", path))
	}
	write()
	// Probes of the absent peers end here.
	n.Sh("ip route add blackhole 172.16.0.0/12")
	n.Bare, n.Args = true, []string{"--nodes-file=" + path}
	n.StartDaemon()
	l.CheckTraffic()

	check := func() {
		t.Helper()
		var listing struct {
			Nftables []struct {
				Set struct {
					Elem []struct {
						Prefix struct {
							Addr string
							Len  int
						}
					}
				}
			}
		}
		l.Must(json.Unmarshal([]byte(n.Sh("nft -j list set inet k3snet pods4")), &listing))
		elements := listing.Nftables[1].Set.Elem
		for _, e := range elements {
			if cidr := fmt.Sprint(e.Prefix.Addr, "/", e.Prefix.Len); !want[cidr] {
				t.Fatalf("the set has %s", cidr)
			}
		}
		got := fmt.Sprint(len(elements), strings.Fields(n.Sh(`nft list set inet k3snet nodes4 | grep -oE '[0-9]+(\.[0-9]+){3}' | wc -l
			ip route show proto 107 | wc -l; ip -4 neigh show dev k3snet.1 nud permanent | wc -l; bridge fdb show dev k3snet.1 | wc -l`)))
		if peers := len(want) - 1; got != fmt.Sprint(peers+1, []int{peers + 1, peers, peers, peers}) {
			t.Fatalf("ranges, [addresses, routes, neighbours, FDB entries] are %s for %d peers", got, peers)
		}
	}
	check()

	writes := metricSum(n, "k3snet_route_writes_total")
	entry("joiner", addr.Next(), "10.251.0.0/24")
	write()
	l.Eventually("the joiner is routed", func() error {
		_, err := n.Try("sh", "-c", "ip route show 10.251.0.0/24 | grep k3snet.1")
		return err
	})
	if more := metricSum(n, "k3snet_route_writes_total") - writes; more != 3 {
		t.Errorf("a join wrote %.0f entries, want a route, a neighbour and a forwarding entry", more)
	}
	check()
}

func TestJoinAndStatusUpdatesCostLittle(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1 := l.Nodes[0]
	l.WaitMesh()
	stop := traceDaemon(n1, "sendto,sendmsg")
	// The timer's audit may fall into one try.
	try := 0
	l.Eventually("a join reads no table", func() error {
		try++
		name := fmt.Sprint("joiner", try)
		dumps := metricSum(n1, "k3snet_route_dumps_total")
		l.API.CreateNode(phantom(name, fmt.Sprintf("10.43.%d.0/24", try), fmt.Sprint("192.168.77.", 100+try)))
		waitPeer(n1, name, "", "")
		defer l.API.DeleteNode(name)
		if now := metricSum(n1, "k3snet_route_dumps_total"); now != dumps {
			return fmt.Errorf("%.0f were read", now-dumps)
		}
		return nil
	})
	newRoute, listConnections := "nlmsg_type=0x18,", regexp.MustCompile(`nlmsg_type=(0x101|0x1<<8\|0x1),`)
	if sent := stop(); !strings.Contains(sent, newRoute) || listConnections.MatchString(sent) {
		t.Errorf("a join must write a route and not list the connections; it sent:\n%s", sent)
	}
	l.Eventually("updates that change nothing of ours cause no pass", func() error {
		passes := metricSum(n1, "k3snet_reconcile_duration_seconds_count")
		for range 20 {
			try++
			l.API.PatchNode("n2/status", fmt.Sprintf(`{"status": {"images": [{"names": ["image:%d"]}]}}`, try))
		}
		if now := metricSum(n1, "k3snet_reconcile_duration_seconds_count"); now != passes {
			return fmt.Errorf("there were %.0f", now-passes)
		}
		return nil
	})
}
