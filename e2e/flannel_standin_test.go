package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// flannelCase is a way to run flannel, with the flags that make k3snet its peer.
type flannelCase struct {
	name    string
	stack   lab.Stack
	flannel lab.Flannel
	args    []string
}

var (
	hostGW        = map[string]any{"Type": "host-gw"}
	directRouting = map[string]any{"Type": "vxlan", "DirectRouting": true}
	oddVXLAN      = map[string]any{"Type": "vxlan", "VNI": 7, "Port": 4789}
)

// flannelCases are those that real flannel can run on any kernel.
var flannelCases = []flannelCase{
	{"vxlan-ipv4", lab.IPv4, lab.Flannel{CNIVersion: "0.3.1"}, nil},
	{"vxlan-dual-nftables", lab.Dual, lab.Flannel{Backend: oddVXLAN, NFTables: true}, []string{"--vxlan-vni=7", "--vxlan-port=4789"}},
	{"direct-routing-ipv4", lab.IPv4, lab.Flannel{Backend: directRouting}, []string{"--vxlan-direct-routing"}},
	{"direct-routing-dual", lab.Dual, lab.Flannel{Backend: directRouting}, []string{"--vxlan-direct-routing"}},
	{"host-gw-ipv4", lab.IPv4, lab.Flannel{Backend: hostGW}, []string{"--backend=host-gw"}},
	{"host-gw-dual", lab.Dual, lab.Flannel{Backend: hostGW}, []string{"--backend=host-gw"}},
}

// lab makes three nodes with nothing running. The third is behind a router,
// where the backend allows that.
func (c flannelCase) lab(t *testing.T) *lab.Lab {
	t.Helper()
	args := append([]string{"--cluster-cidr=" + c.stack.ClusterCIDR()}, c.args...)
	if c.stack == lab.Dual {
		args = append(args, "--flannel-opt=ipv6-masq")
	}
	l := lab.New(t, lab.Options{Nodes: 2, Stack: c.stack, API: true, NoDaemon: true, Args: args})
	var third lab.NodeOptions
	if c.flannel.Backend["Type"] != "host-gw" {
		third.Network = l.AddFarNetwork()
	}
	l.AddNode(third)
	return l
}

// The stand-in is worth as much as it is like flannel.
func TestStandInLeavesWhatFlannelLeaves(t *testing.T) {
	t.Parallel()
	lab.Peer(t, "flanneld")
	random := regexp.MustCompile(`([0-9a-f]{2}:){5}[0-9a-f]{2}|veth[0-9a-f]{8}`)
	numbered := regexp.MustCompile(`(flannel-ipv.*) \d{3}:`)
	for _, c := range flannelCases {
		t.Run(c.name, func(t *testing.T) {
			var states [2]lab.Snapshot
			for i, name := range []string{"real", "stand-in"} {
				t.Run(name, func(t *testing.T) {
					c.flannel.StandIn = i == 1
					l := c.lab(t)
					for _, n := range l.Nodes {
						n.StartFlannel(c.flannel)
					}
					l.WaitMesh()
					n := l.Nodes[0]
					lines := append(n.Kernel().Without(`flannel-ipv.*: comment`), n.ReadFile("/run/flannel/subnet.env"), n.ReadFile("/var/lib/cni/flannel/"+n.Pod().Runtime.ContainerID))
					for key, value := range l.API.GetNode(n.Name).Annotations {
						lines = append(lines, fmt.Sprintf("annotation %s=%s", key, value))
					}
					for _, line := range lines {
						// The comments that were left out shift the numbers.
						line = numbered.ReplaceAllString(line, "$1")
						states[i] = append(states[i], random.ReplaceAllString(line, "RANDOM"))
					}
					slices.Sort(states[i])
				})
			}
			if err := states[1].Equal(states[0]); err != nil && !t.Failed() {
				t.Errorf("the stand-in (+) differs from flannel (-): %v", err)
			}
		})
	}
}
