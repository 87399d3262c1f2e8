package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func emptyNode(t *testing.T) *lab.Node {
	lab.Binary(t, "k3snet")
	return lab.New(t, lab.Options{Nodes: 1, NoDaemon: true, NoPlugin: true}).Nodes[0]
}

func TestInstallPlacesOnlyBinaries(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, before string
		args, want   []string
	}{
		{name: "empty node", want: []string{"/opt/cni/bin/k3snet", "/opt/cni/bin/loopback"}},
		{name: "custom", args: []string{"--mode=custom"}, want: []string{"/opt/cni/bin/k3snet", "/opt/cni/bin/loopback"}},
		{name: "disabled", args: []string{"--mode=disabled"}},
		{name: "k3s's none", args: []string{"--flannel-backend=none"}},
		{name: "dry run", args: []string{"--dry-run"}},
		{name: "moved", args: []string{"--cni-bin-dir=/var/lib/a/b"}, want: []string{"/var/lib/a/b/k3snet", "/var/lib/a/b/loopback"}},
		{name: "the host's loopback", before: "cp /bin/true /opt/cni/bin/loopback", want: []string{"/opt/cni/bin/k3snet"}},
		{name: "a link that leads out of sight", before: "ln -s /nowhere /opt/cni/bin/loopback", want: []string{"/opt/cni/bin/k3snet"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := emptyNode(t)
			n.Sh("%s", c.before)
			before := n.Snapshot()
			for range 2 {
				_, err := n.Command(append([]string{"install"}, c.args...)...)
				n.Lab.Must(err)
			}
			var added []string
			for _, line := range n.Snapshot() {
				if !slices.Contains(before, line) {
					added = append(added, strings.Fields(line)[1])
				}
			}
			if !slices.Equal(added, c.want) {
				t.Errorf("install changed %v, want %v", added, c.want)
			}
			_, err := n.Command(append([]string{"uninstall", n.Lab.SourceFlag()}, c.args...)...)
			n.Lab.Must(errors.Join(err, n.Snapshot().Equal(before)))
		})
	}
}

func TestInstallUnderRunningADDs(t *testing.T) {
	t.Parallel()
	n := emptyNode(t)
	l := n.Lab
	// Two releases, whose plugins differ by some bytes at the end.
	for _, release := range []string{"0", "1"} {
		n.Sh("mkdir %s; cp %s %s %[1]s; echo %[1]s >>%[1]s/k3snet", filepath.Join(l.Dir, release), lab.Binary(t, "k3snet"), lab.Binary(t, "k3snet-daemon"))
	}
	install := func(release int) error {
		_, err := n.Try(filepath.Join(l.Dir, fmt.Sprint(release), "k3snet-daemon"), "install")
		return err
	}
	l.Must(install(0))
	n.WriteConflist(`{"type": "k3snet", "podCIDRs": ["10.42.1.0/24"]}`)
	pod := n.NewPod("pod")
	done := make(chan error, 1)
	go func() {
		var err error
		for i := 1; i <= 21; i++ {
			err = errors.Join(err, install(i%2))
		}
		done <- err
	}()
	for len(done) == 0 {
		if err := errors.Join(pod.Add(), pod.Del()); err != nil {
			t.Error(err)
		}
	}
	l.Must(<-done)
	n.Sh("cd /opt/cni/bin; cmp k3snet %s/1/k3snet; cmp k3snet loopback; test $(ls -A | wc -l) = 2", l.Dir)
}

func TestConfDirOfAnotherUserIsExplained(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true}).Nodes[0]
	n.Run("chown", "1001", "/etc/cni/net.d")
	n.LaunchDaemon()
	n.WaitLog("dacOverride=true")
	if n.Ready() == nil {
		t.Error("the daemon is ready with no conflist")
	}
	n.Run("chown", "0", "/etc/cni/net.d")
	n.WaitReady()
}

// This one unloads a module, so it runs only where the kernel is the test's own.
func TestInstallLoadsBridgeNetfilter(t *testing.T) {
	if !lab.InVM() {
		lab.KernelLacks(t, "a br_netfilter that a test may unload (the VM runs this test)")
	}
	n := emptyNode(t)
	n.Run("modprobe", "-r", "br_netfilter")
	install := []string{lab.Binary(t, "k3snet-daemon"), "install"}
	out, err := n.Exec(lab.Cmd{Args: install, Caps: []int{unix.CAP_DAC_OVERRIDE}})
	n.Lab.Must(err)
	wantPrinted(t, out.Stderr, "modprobe br_netfilter")
	_, err = n.Exec(lab.Cmd{Args: install, Caps: []int{unix.CAP_DAC_OVERRIDE, unix.CAP_SYS_MODULE}})
	n.Lab.Must(err)
	if _, err := os.Stat("/sys/module/br_netfilter"); err != nil {
		t.Error(err)
	}
}
