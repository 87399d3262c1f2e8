// Command conformance runs the upstream tests of ClusterNetworkPolicy against k3snet, on a real cluster in the lab. See docs/testing.md.
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/tools/image/oci"
)

// The suite asks for this image by name. The nodes get ./agnhost under it.
const image = "registry.k8s.io/e2e-test-images/agnhost:2.45"

func main() {
	pattern := flag.String("run", "", "run only the tests whose names match")
	flag.Parse()
	lab.Main(func() int { return lab.Run("conformance", func(t lab.T) { run(t, *pattern) }) })
}

func run(t lab.T, pattern string) {
	t.Logf("starting a cluster of two nodes")
	c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 2})
	self, err := os.Executable()
	c.Must(err)
	beside := func(name string) string { return filepath.Join(filepath.Dir(self), name) }

	c.API.InstallPolicyCRD()
	c.Install()
	c.Import(image, []string{"/bin/sleep", "2147483647"}, lab.BusyboxLayer(t), oci.Files{
		"/agnhost":  lab.Executable(t, beside("agnhost")),
		"/bin/bash": {Data: []byte("#!/bin/sh\nexec /bin/sh \"$@\"\n"), Mode: 0o755},
	})

	suite := c.API.Start(lab.Cmd{Env: c.AdminEnv(), Args: []string{
		beside("suite"), "-test.v", "-test.timeout=1h", "-test.run=TestConformance/(" + pattern + ")",
	}})
	log := follow(suite)
	count := func(result string) int { return strings.Count(log, "\n    --- "+result+": ") }
	t.Logf("%d tests passed, %d failed and %d were skipped", count("PASS"), count("FAIL"), count("SKIP"))
	if err := suite.Wait(); err != nil || count("PASS") == 0 || count("SKIP") > 0 {
		t.Errorf("the suite did not pass")
	}
}

// follow prints what a process says until it ends, and returns it all.
func follow(p *lab.Process) (log string) {
	for running := true; running; time.Sleep(time.Second) {
		running = p.Running()
		shown := len(log)
		log = p.Log()
		fmt.Print(log[shown:])
	}
	return log
}
