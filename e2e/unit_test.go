package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestSystemdWaitsForAFileButNotForASettingThatDoesNotFit(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true})
	n := l.Nodes[0]
	machine := n.StartSystemd()
	shipped, err := os.ReadFile("../conf/host/k3snet.service")
	l.Must(err)
	machine.Run("install", "-D", "-t", "/usr/local/bin", lab.Binary(t, "k3snet-daemon"), lab.Binary(t, "k3snet"))
	start := func(flags, want string) {
		t.Helper()
		n.WriteFile("/etc/k3snet.service", strings.ReplaceAll(string(shipped), "--kubeconfig=/etc/k3snet/kubeconfig", flags))
		machine.Run("sh", "-c", "cp /etc/k3snet.service /etc/systemd/system; systemctl daemon-reload; systemctl restart --no-block k3snet")
		l.Eventually("the unit is "+want, func() error {
			if got := machine.Run("systemctl", "show", "--value", "-p", "SubState", "k3snet"); got != want+"\n" {
				return fmt.Errorf("it is %s", got)
			}
			return nil
		})
	}
	start("--nodes-file=/etc/late.yaml", "auto-restart")
	n.Sh("cp %s /etc/late.yaml", l.NodesFile())
	n.WaitReady()
	start("--nodes-file=/etc/late.yaml --pod-cidr=10.99.0.0/24", "failed")
}
