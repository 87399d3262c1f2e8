package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const (
	ownConflist = "/etc/cni/net.d/05-k3snet.conflist"
	// meetsObstacle is longer than the daemon takes to poll files and iptables-legacy.
	meetsObstacle = 2500 * time.Millisecond
	// unhindered is ample for what takes milliseconds. With meetsObstacle it is
	// less than the shortest wait for a lock, which is 10 s.
	unhindered = 7 * time.Second
)

// wantUnhindered wants check to pass with no wait for an obstacle, also inside check.
func wantUnhindered(l *lab.Lab, what string, check func() error) {
	l.T.Helper()
	if took := l.Within(unhindered, what, check); took > unhindered {
		l.T.Fatalf("this took %v: %s", took, what)
	}
}

// wantLoopGoesOn wants repairs and a join on the first of two nodes.
func wantLoopGoesOn(l *lab.Lab) {
	l.T.Helper()
	n1, n2 := l.Nodes[0], l.Nodes[1]
	routed := func() error { return n1.RoutesBy(n2, `k3snet\.1`) }
	n1.Sh("ip link del k3snet.1")
	wantUnhindered(l, "the tunnel is back", routed)
	n1.Sh("ip route del %s", n2.PodCIDR(lab.V4))
	wantUnhindered(l, "the route is back", routed)

	port := hostVeth(n1.Pod())
	n1.Sh("ip link set %s nomaster", port)
	wantUnhindered(l, "the port is back", func() error {
		if n1.Link(port).Attrs().MasterIndex == 0 {
			return errors.New("it is on no bridge")
		}
		return nil
	})

	joiner := l.AddNode(lab.NodeOptions{NoDaemon: true})
	wantUnhindered(l, "the new node is routed", func() error { return n1.RoutesBy(joiner, `k3snet\.1`) })
	joiner.StartDaemon()
	joiner.Pod().WaitReach(n1.Pod().IP(lab.V4))
}

func wantStatusAnswers(l *lab.Lab) {
	l.T.Helper()
	wantUnhindered(l, "status and metrics answer", func() error {
		_, statusErr := l.Nodes[0].Command("status")
		_, metricsErr := l.Nodes[0].Get("http://127.0.0.1:9477/metrics")
		return errors.Join(statusErr, metricsErr)
	})
}

func wantDaemonEnds(l *lab.Lab) {
	l.T.Helper()
	daemon := l.Nodes[0].Daemon
	daemon.Signal(unix.SIGTERM)
	wantUnhindered(l, "SIGTERM ends the daemon", func() error {
		if daemon.Running() {
			return errors.New("it runs")
		}
		return daemon.Wait()
	})
}

// A heldLock is one that the daemon needs, in order to mend some damage.
type heldLock struct {
	path, mode string
	// before prepares the node for the daemon's start.
	before string
	damage func(loadedPod)
	mended func(loadedPod) error
}

// flushLegacy gets past the lock that is held, by naming another.
func flushLegacy(table, chain string) func(loadedPod) {
	return func(p loadedPod) {
		p.Node.Sh("XTABLES_LOCKFILE=/run/other.lock iptables-legacy -t %s -F %s", table, chain)
	}
}

func reachesOutside(p loadedPod) error {
	return p.SeenAs(p.Lab.Outside.IP(lab.V4), p.Node.IP(lab.V4))
}

var heldLocks = map[string]heldLock{
	"host-ports": {
		path: "/run/k3snet/hostports.lock", mode: "nftables",
		damage: func(p loadedPod) { p.Node.NFT("delete table inet k3snet-hostports") },
		mended: loadedPod.answersOutside,
	},
	"leases": {
		path: pluginLeases + "lock", mode: "nftables",
		damage: func(p loadedPod) { p.Destroy() },
		mended: func(p loadedPod) error {
			return p.Node.Files().Matching(pluginLeases + p.IP(lab.V4).String() + " ").Equal(nil)
		},
	},
	"xtables-forward": {
		path: "/run/xtables.lock", mode: "nftables",
		// Only the pods' way out depends on the daemon's chain.
		before: "iptables-legacy -P FORWARD DROP; iptables-legacy -A FORWARD -s 10.42.0.0/16 -d 10.42.0.0/16 -j ACCEPT",
		damage: flushLegacy("filter", "K3SNET-FORWARD"), mended: reachesOutside,
	},
	"xtables-mode": {
		path: "/run/xtables.lock", mode: "iptables", before: "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT",
		damage: flushLegacy("nat", "K3SNET-POSTROUTING"), mended: reachesOutside,
	},
}

// hold returns a lab whose first daemon has work that needs the lock.
func (h heldLock) hold(t *testing.T) (l *lab.Lab, holder *lab.Process, pod loadedPod) {
	l = lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: []string{"--firewall-mode=" + h.mode}})
	n1 := l.Nodes[0]
	n1.Sh("%s", h.before)
	l.StartDaemons()
	l.WaitMesh()
	pod = addLoadedPod(n1, 8080)
	// The wait for the lock must not begin before the damage.
	waitAtRest(n1)
	holder = n1.HoldLock(h.path)
	h.damage(pod)
	time.Sleep(meetsObstacle)
	return l, holder, pod
}

func TestHeldLockStopsOnlyItsOwnWork(t *testing.T) {
	t.Parallel()
	for name, lock := range heldLocks {
		t.Run(name+"/repairs", func(t *testing.T) {
			t.Parallel()
			l, holder, pod := lock.hold(t)
			wantLoopGoesOn(l)
			if lock.mended(pod) == nil {
				t.Error("the damage was mended without the lock")
			}
			holder.Kill()
			l.Eventually("the damage is mended once the lock is free", func() error { return lock.mended(pod) })
			l.CheckTraffic()
		})
		for what, want := range map[string]func(*lab.Lab){"status": wantStatusAnswers, "stop": wantDaemonEnds} {
			t.Run(name+"/"+what, func(t *testing.T) {
				t.Parallel()
				l, _, _ := lock.hold(t)
				want(l)
			})
		}
	}
}

func TestFIFOStopsNothing(t *testing.T) {
	t.Parallel()
	for name, path := range map[string]string{
		"other-conflist": "/etc/cni/net.d/00-x.conflist", "own-conflist": ownConflist,
		"subnet.env": "/run/flannel/subnet.env", "node.json": "/run/k3snet/node.json",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2})
			n1 := l.Nodes[0]
			l.WaitMesh()
			// Only regular files are listed, so this is empty for a name that is not the daemon's.
			file := func() lab.Snapshot { return n1.Files().Matching("^file " + path + " ") }
			before := file()
			waitPutBack := func() { l.Eventually(path+" is as before", func() error { return file().Equal(before) }) }

			n1.PutFIFO(path)
			time.Sleep(meetsObstacle)
			wantLoopGoesOn(l)
			wantStatusAnswers(l)
			waitPutBack()
			wantDaemonEnds(l)

			n1.PutFIFO(path)
			n1.StartDaemon()
			waitPutBack()
			if len(before) == 0 {
				// It is not the daemon's to remove, and the runtime would hang on it.
				l.Must(os.Remove(n1.Path(path)))
			}
			l.CheckTraffic()
		})
	}
}

// peakMiB returns the most memory that a process has held.
func peakMiB(n *lab.Node, p *lab.Process) int {
	n.Lab.T.Helper()
	_, rest, _ := strings.Cut(n.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid)), "VmHWM:")
	var kiB int
	_, err := fmt.Sscan(rest, &kiB)
	n.Lab.Must(err)
	return kiB >> 10
}

func TestHugeFileIsReplacedUnread(t *testing.T) {
	t.Parallel()
	for name, path := range map[string]string{"conflist": ownConflist, "subnet.env": "/run/flannel/subnet.env"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2})
			n1 := l.Nodes[0]
			l.WaitMesh()
			file := func() lab.Snapshot { return n1.Files().Matching("^file " + path + " ") }
			before, peak := file(), peakMiB(n1, n1.Daemon)

			l.Must(os.Truncate(n1.Path(path), 300<<20))
			l.Eventually(path+" is as before", func() error { return file().Equal(before) })
			if now := peakMiB(n1, n1.Daemon); now > peak+50 {
				t.Errorf("the daemon's peak went from %d to %d MiB", peak, now)
			}
			wantLoopGoesOn(l)
			l.CheckTraffic()
		})
	}
}
