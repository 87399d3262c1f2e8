package e2e

import (
	"archive/tar"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// TestRelease starts from a clone, as a user does. One node installs from the
// clone and one from `make release`, each under a real systemd.
func TestRelease(t *testing.T) {
	t.Parallel()
	for _, program := range []string{"git", "make", "go", "kubectl", "helm"} {
		lab.Need(t, program)
	}
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true, NoPlugin: true})
	// The shell of a developer, in the sandbox.
	sh := func(script string) string {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir = l.Dir
		cmd.Env = append(os.Environ(), "ROOT="+lab.Root(), "ARCHES="+runtime.GOARCH, "PLUGINS=linux/"+runtime.GOARCH,
			"VERSION=test", "MAKEFLAGS=", "DEBS="+lab.DebDir(t))
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
		return string(out)
	}
	// A commit of the tree as it is, so that uncommitted work is tested too.
	sh(`git init -q --bare origin
		git --git-dir=origin --work-tree="$ROOT" add -A
		git --git-dir=origin --work-tree="$ROOT" -c user.name=lab -c user.email=lab@localhost -c commit.gpgsign=false commit -qm tree
		git clone -q "file://$PWD/origin" clone
		clone/install.sh --no-start --prefix built
		built/bin/k3snet-daemon version | grep -q test
		(cd clone && GOBIN=$OLDPWD/gobin go install ./plugins/k3snet ./daemon/k3snet-daemon)
		gobin/k3snet-daemon install --dry-run --cni-bin-dir="$PWD/cni" | grep -q 'would install'
		# These spare linking them again.
		mkdir -p clone/dist/linux-$ARCHES clone/dist/kubectl-linux-$ARCHES
		cp clone/bin/k3snet* clone/dist/linux-$ARCHES; cp clone/bin/kubectl-k3snet clone/dist/kubectl-linux-$ARCHES
		make -C clone dist
		(cd clone/dist && sha256sum -c SHA256SUMS)`)
	image := checkImagePush(t, sh)
	checkDownloads(t, sh, image)
	sh(`mkdir archive; tar -xzf clone/dist/release/k3snet-test-linux-$ARCHES.tar.gz -C archive --strip-components=1`)

	kubeconfig := hostKubeconfig(l)
	const oddPrefix = "/opt/50% off"
	installs := [][]string{
		{l.Dir + "/archive/install.sh"},
		{l.Dir + "/clone/install.sh", "--prefix", oddPrefix},
	}
	flags := [][]string{nil, {"--", "--kubeconfig=/etc/k3snet/kubeconfig", `--iface-regex=^eth\d$`, "--iface-regex", `"a b" %i`}}
	var machines []*lab.Systemd
	var before []lab.Snapshot
	refuses := func(i int, why string, args ...string) {
		t.Helper()
		if out, err := machines[i].Try(slices.Concat(installs[i], args)...); err == nil || !strings.Contains(out, why) {
			t.Errorf("install.sh %q gives %v, want a refusal with %q: %s", args, err, why, out)
		}
	}
	state := func(n *lab.Node) lab.Snapshot {
		return n.Snapshot().Without(`^file /run/(systemd|lab|mount)/|^file /etc/machine-id|^sysctl .*(forward|accept_ra)`)
	}
	for i, n := range l.Nodes {
		machines = append(machines, n.StartSystemd())
		// An installation that never worked can be removed too.
		wantPrinted(t, machines[i].Run(installs[i]...), "There is no /etc/k3snet/kubeconfig")
		machines[i].Run(append(installs[i], "--uninstall")...)

		n.WriteFile("/etc/k3snet/kubeconfig", kubeconfig)
		before = append(before, state(n))
		refuses(i, "udp", "--", "--backend=udp")
		refuses(i, "absolute path", "--", "--kubeconfig", "kubeconfig")
		refuses(i, "absolute path", "--", "--nodes-file=nodes.yaml")
		l.Must(state(n).Equal(before[i]))
		machines[i].Run(slices.Concat(installs[i], flags[i])...)
	}
	for _, n := range l.Nodes {
		n.WaitReady()
	}
	l.CheckTraffic()

	// An upgrade keeps the flags and the traffic; a refused uninstall, the daemon.
	pinger := l.Nodes[0].Pod().StartPinger(l.Nodes[1].Pod().IP(lab.V4))
	for i, n := range l.Nodes {
		machines[i].Run(installs[i]...)
		n.WaitReady()
		refuses(i, "stays installed", "--uninstall")
		// A second copy leaves the service alone.
		refuses(i, "already installed", "--prefix=/opt/second")
		machines[i].Run(installs[i][0], "--prefix=/opt/second", "--no-start")
		machines[i].Run(installs[i][0], "--prefix=/opt/second", "--uninstall")
		n.WaitReady()
	}
	pinger.WantNoLoss()
	running := machines[1].Run("sh", "-c", "cat /proc/$(systemctl show --value -p MainPID k3snet)/cmdline")
	if want := oddPrefix + "/bin/k3snet-daemon\x00" + strings.Join(flags[1][1:], "\x00") + "\x00"; running != want {
		t.Errorf("systemd runs %q, want %q", running, want)
	}

	for i, n := range l.Nodes {
		for _, p := range n.Pods() {
			p.Remove()
		}
		for range 2 {
			machines[i].Run(append(installs[i], "--uninstall")...)
		}
		l.Must(state(n).Equal(before[i]))
		if left := machines[i].Run("find", "/usr/local", "/etc/systemd", "-name", "*k3snet*"); left != "" {
			t.Errorf("%s still has %s", n.Name, left)
		}
	}

	sh("echo >>archive/bin/k3snet")
	refuses(0, "damaged")
}

// hostKubeconfig follows the manual: the account in conf/k3snet-host.yaml, and
// the script that makes a kubeconfig of its token.
func hostKubeconfig(l *lab.Lab) string {
	admin := l.API.Kubeconfig("admin")
	l.API.Start(lab.Cmd{Args: []string{
		lab.Need(l.T, "kube-controller-manager"), "--kubeconfig=" + admin, "--leader-elect=false", "--secure-port=0",
		"--controllers=serviceaccount-token", "--root-ca-file=" + l.API.CertFile, "--service-account-private-key-file=" + l.API.KeyFile,
	}})
	var kubeconfig string
	conf := filepath.Join(l.Dir, "archive", "conf")
	l.Eventually("the account has a token", func() error {
		r, err := l.API.Exec(lab.Cmd{
			Args: []string{"sh", "-ec", `kubectl apply -f "$0/k3snet-host.yaml" >&2; "$0/host/kubeconfig.sh" "$1"`, conf, l.API.URL()},
			Env:  []string{"KUBECONFIG=" + admin, "HOME=" + l.Dir},
		})
		kubeconfig = r.Stdout
		return err
	})
	return kubeconfig
}

// checkDownloads uses what `make release` has written.
func checkDownloads(t *testing.T, sh func(string) string, image string) {
	sums := sh(`cd clone/dist/release; sha256sum -c SHA256SUMS`)
	for _, name := range []string{"k3snet-image.tar", "k3snet.yaml", "k3snet-k3s.yaml", "k3snet-host.yaml", "k3snet-0.0.0-gtest.tgz",
		"k3snet-test-linux-" + runtime.GOARCH + ".tar.gz", "kubectl-k3snet-test-linux-" + runtime.GOARCH + ".tar.gz"} {
		wantPrinted(t, sums, "(?m)^"+name+": OK")
	}
	wantPrinted(t, sh(`tar -xOf clone/dist/release/k3snet-image.tar index.json`), `"io.containerd.image.name": ?"`+image+`"`)
	wantPrinted(t, sh(`cat clone/dist/release/k3snet-k3s.yaml`), `image: "`+image+`"`, "hostPortLoopback: true")
	wantPrinted(t, sh(`helm template clone/dist/release/*.tgz --set metrics.prometheusRule.enabled=true`), `image: "`+image+`"`, "K3snetNotReady")
	wantPrinted(t, sh(`mkdir plugin; tar -xzf clone/dist/release/kubectl-*.tar.gz -C plugin --strip-components=1
		export PATH=$PWD/plugin:$PATH; kubectl k3snet version; kubectl __complete k3snet smo; grep -m1 client-go plugin/THIRD-PARTY-LICENSES`),
		"(?m)^.*test$", "smoke-test", "k8s.io/client-go@")
}

// checkImagePush makes a release, and returns the name of its image.
func checkImagePush(t *testing.T, sh func(string) string) string {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	tag, err := name.NewTag(server.Listener.Addr().String() + "/k3snet:test")
	if err != nil {
		t.Fatal(err)
	}
	out := sh(`mkdir -p clone/.tools/debs; ln -s "$DEBS" clone/.tools/debs/
		echo {} >config.json; DOCKER_CONFIG=$PWD make -C clone release IMAGEFLAGS=-fetch=false PUSH=1 IMAGE=` + tag.String())
	pushed, err := remote.Get(tag, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
	if err != nil {
		t.Fatal(err)
	}
	wantPrinted(t, out, "wrote dist/release/k3snet-image.tar: .*@"+pushed.Digest.String())
	img, err := pushed.Image()
	if err != nil {
		t.Fatal(err)
	}
	var files []string
	for r := tar.NewReader(mutate.Extract(img)); ; {
		h, err := r.Next()
		if err != nil {
			break
		}
		files = append(files, h.Name)
	}
	wantPrinted(t, strings.Join(files, " "), "bin/k3snet ", "bin/k3snet-daemon", "ip6tables-legacy-restore", "iptables-nft-save", "libxt_conntrack.so",
		"doc/iptables/copyright", "doc/libc6/copyright", "common-licenses/GPL-2", "doc/k3snet/LICENSE", "doc/k3snet/THIRD-PARTY-LICENSES")
	return tag.String()
}
