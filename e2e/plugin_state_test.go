package e2e

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/podnet"
)

func TestPodsOutliveTheirRecords(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	node := n.playDaemon()
	a, b := n.addWith("a", loaded(8080)), n.AddPod("b")
	links := n.Kernel().Matching(`^link `)

	n.Sh("rm -r /run/k3snet")
	n.playDaemon()
	_, err := n.tryRepair(node)
	n.Lab.Must(err)
	n.gc(a, b)
	n.wantLeases(a, b)
	n.Lab.Must(n.Kernel().Matching(`^link `).Equal(links))
	n.wantPodTraffic(a, b)

	n.Sh("rm -r /run/k3snet")
	n.Lab.Must(a.Del())
	n.wantLeases(b)
	n.Lab.Must(b.Del())
	n.wantNoPods()
}

func TestHeldLocksStopOnlyTheirOwnRepair(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	node := n.playDaemon()
	var settings layout.PodSettings
	n.Must(func() (err error) { settings, err = pods.ReadSettings(); return err })
	a, b := n.addWith("a", loaded(8080)), n.AddPod("b")
	n.Sh("ip link del cni0; echo gone >%s10.42.1.200", pluginLeases)
	leaseLock, err := files.TryLock(n.Path(pluginLeases + "lock"))
	n.Lab.Must(err)
	portLock, err := files.TryLock(n.Path("/run/k3snet/hostports.lock"))
	n.Lab.Must(err)

	var links pods.LinkRepair
	n.Must(func() (err error) { links, err = pods.RepairLinks(t.Context(), settings); return err })
	if !slices.Equal(links.Repaired, []string{"bridge", "port"}) || !links.BridgeServes || !links.LeasesOff {
		t.Errorf("got %+v", links)
	}
	n.wantPodTraffic(a, b)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	err = n.Do(func() error { _, err := pods.RepairLeases(ctx, settings); return err })
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("repairing the leases gave %v", err)
	}
	leaseLock.Unlock()
	portLock.Unlock()
	n.repair(node, "lease")
	n.wantLeases(a, b)
}

// A bucket that is smaller than the new frames would drop them all.
func TestResizedPodGetsALargerBucket(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	n.playDaemon()
	a := n.addWith("a", keys{"bandwidth": keys{"IngressRate": 512_000}})
	n.playDaemon(func(node *podnet.Node) { node.MTU = 9000 })
	n.AddPod("b")
	if qdisc := n.Sh("tc -j qdisc show dev %s", hostVeth(a)); !strings.Contains(qdisc, `"burst":1812`) {
		t.Errorf("the bucket does not hold two frames of 9000 bytes: %s", qdisc)
	}
}
