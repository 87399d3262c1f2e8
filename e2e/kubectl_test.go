package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// TestKubectlPlugin runs every command of the plugin against one real cluster.
// A step leaves the cluster healthy, with the values that it found.
func TestKubectlPlugin(t *testing.T) {
	t.Parallel()
	c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 3})
	c.Install("config.networkPolicy=true")
	for _, step := range []struct {
		name string
		run  func(*testing.T, *lab.Cluster)
	}{
		{"routes", checkPluginRoutes},
		{"healthy", checkPluginOnAHealthyCluster},
		{"faults", checkPluginOnFaults},
		{"trace", checkPluginTrace},
		{"bundle", checkPluginBundle}, // the last, since it leaves the cluster broken
	} {
		t.Run(step.name, func(t *testing.T) {
			whole := c.T
			c.T = t
			defer func() { c.T = whole }()
			step.run(t, c)
		})
	}
}

func checkPluginRoutes(t *testing.T, c *lab.Cluster) {
	out, err := c.Plugin("routes")
	c.Must(err)
	wantPrinted(t, out.Stdout, `n1 +10\.42\.\d+\.0/24 +`+c.Nodes[0].Addrs[0].Addr().String(), `n3 +10\.42\.`)
}
