package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// The worked example of docs/backends.md.
func TestCloudLayout(t *testing.T) {
	t.Parallel()
	for name, api := range map[string]bool{"api": true, "file": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{API: api, NoDaemon: true,
				Args: []string{"--backend=external", "--bridge=cbr0", "--hairpin-mode=promiscuous-bridge"}})
			subnet := l.AddNetwork("vpc", "10.96.0.1/11")
			for _, row := range [][3]string{
				{"master1", "10.101.1.1", "10.201.1.0/24"},
				{"worker1", "10.102.1.1", "10.202.1.0/24"},
				{"worker2", "10.102.2.1", "10.202.2.0/24"},
			} {
				n := l.AddNode(lab.NodeOptions{Name: row[0], Network: subnet, Addrs: []string{row[1] + "/11"}, PodCIDRs: row[2:], Unlisted: true})
				if api {
					// The cluster allocates no podCIDRs.
					object := n.Object()
					object.Spec.PodCIDR, object.Spec.PodCIDRs = "", nil
					l.API.CreateNode(object)
					n.Args = append(n.Args, "--pod-cidr="+row[2])
				} else {
					n.Register()
				}
			}
			l.StartDaemons()
			master, worker := l.Nodes[0], l.Nodes[1]
			l.Must(master.Pod().Unreachable(worker.Pod().IP(lab.V4)))

			routes := func(format string) string {
				r, err := master.Command("routes", l.SourceFlag(), "-o", format)
				l.Must(err)
				return r.Stdout
			}
			var table []struct{ Name, PodCIDR, NextHop string }
			l.Eventually("routes has every node", func() error {
				if err := json.Unmarshal([]byte(routes("json")), &table); err != nil || len(table) == 3 {
					return err
				}
				return fmt.Errorf("it has %v", table)
			})
			for _, r := range table {
				if r.Name == "worker2" && !api {
					l.Eventually("doctor names the route that is still missing", func() error {
						out, err := master.Command("doctor")
						if err == nil || !strings.Contains(out.Stdout, r.PodCIDR) || strings.Contains(out.Stdout, "10.202.1.0/24") {
							return errors.New(out.Stdout)
						}
						return nil
					})
				}
				l.Router.Run("ip", "route", "add", r.PodCIDR, "via", r.NextHop)
			}
			l.CheckTraffic() // it wants each pod's own address, so there is no NAT between the ranges

			if bridge := master.Link("cbr0"); bridge == nil || bridge.Attrs().Promisc == 0 || master.Link("cni0") != nil {
				t.Errorf("want one bridge, cbr0, promiscuous: %v", bridge)
			}
			for format, want := range map[string]string{
				"table":     "worker2 10.202.2.0/24 10.102.2.1",
				"terraform": `"worker2" = { pod_cidr = "10.202.2.0/24", next_hop = "10.102.2.1" }`,
			} {
				if got := routes(format); !strings.Contains(strings.Join(strings.Fields(got), " "), want) {
					t.Errorf("routes -o %s lacks %s:\n%s", format, want, got)
				}
			}
		})
	}
}
