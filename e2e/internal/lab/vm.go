package lab

import (
	"bufio"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const vmVar = "K3SNET_LAB_VM"

// InVM reports whether this is the run that a VM started.
func InVM() bool { return os.Getenv(vmVar) != "" }

func slowerInVM(d time.Duration) time.Duration {
	if InVM() {
		return 6 * d
	}
	return d
}

// The kernel loads all other modules on demand, as on a real node.
const vmInit = `#!/bin/sh
export PATH=/bin:/sbin CI=true ` + vmVar + `=1 ` + binVar + `=/k3snet ` + peerVar + `=/peers
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm
touch ` + bootNet + `; mount --bind /proc/self/ns/net ` + bootNet + `
modprobe -a tun overlay br_netfilter
echo "kernel $(uname -r)"
/k3snet/test -test.v -test.parallel=2 -test.run '%s' || failed=yes
echo "failed: ${failed:-no}"
poweroff -f
`

// VM is Debian's kernel under qemu. It has no network and no Go; it has busybox,
// iproute2 and the firewall tools. Emulation makes it some twenty times slower.
type VM struct {
	// NICs adds the cards that JoinBy takes.
	NICs bool
	// Flannel adds the real one, and the API server that it needs.
	Flannel bool
	// Kernel, if set, is a version that scripts/tools.sh has unpacked beside the usual one.
	Kernel string
}

// Run runs tests of this same binary, and fails unless each passes. A name may
// be that of a subtest.
func (vm VM) Run(t T, tests ...string) {
	t.Helper()
	needSandbox(t)
	if runtime.GOARCH != "amd64" {
		LeaveOut(t, "needs an amd64 machine, for the VM")
	}
	qemu := Need(t, "qemu-system-x86_64")
	kernelDir := filepath.Join(Root(), ".tools", strings.TrimSuffix("kernel-"+vm.Kernel, "-"))
	kernels, _ := filepath.Glob(kernelDir + "/boot/vmlinuz-*")
	if len(kernels) != 1 {
		LeaveOut(t, "needs Debian's kernel, from scripts/tools.sh vm old-kernel")
	}
	// Alternatives at the top level of one pattern may each have their subtests.
	var patterns []string
	for _, name := range tests {
		patterns = append(patterns, "^"+strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^")+"$")
	}
	initrd := vm.buildInitrd(t, kernelDir, fmt.Sprintf(vmInit, strings.Join(patterns, "|")))

	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, qemu, "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "4096",
		"-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", kernels[0], "-initrd", initrd,
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests")
	if vm.NICs {
		args, files := cables(t)
		cmd.Args, cmd.ExtraFiles = append(cmd.Args, args...), files
	}
	out, err := cmd.CombinedOutput()
	log := strings.ReplaceAll(string(out), "\r", "")
	t.Logf("%s", log)
	must(t, err)
	if !strings.Contains(log, "\nfailed: no\n") {
		t.Errorf("the tests in the VM did not all end well")
	}
	for _, name := range tests {
		if !strings.Contains(log, "--- PASS: "+name+" (") {
			t.Errorf("%s did not pass in the VM", name)
		}
	}
}

func (vm VM) buildInitrd(t T, kernelDir, script string) string {
	t.Helper()
	file, err := os.CreateTemp(scratch, "initrd")
	must(t, err)
	t.Cleanup(func() { _ = file.Close(); _ = os.Remove(file.Name()) })
	a := &archive{t: t, w: bufio.NewWriter(file), seen: map[string]bool{"/": true}}
	for _, dir := range []string{"/proc", "/sys", "/dev", "/run", "/tmp", "/opt", "/etc", "/var/lib", "/var/log"} {
		a.add(dir, unix.S_IFDIR|0o755, nil)
	}
	a.link("/var/run", "/run")
	a.add("/init", unix.S_IFREG|0o755, []byte(script))
	a.copy("/etc/protocols", "/etc/protocols")
	a.program("/k3snet/test", "/proc/self/exe")
	a.program("/k3snet/k3snet", Binary(t, "k3snet"))
	a.program("/k3snet/k3snet-daemon", Binary(t, "k3snet-daemon"))
	if vm.Flannel {
		for _, name := range append([]string{"flanneld"}, FlannelPlugins...) {
			a.program("/peers/"+name, Peer(t, name))
		}
		a.program("/bin/etcd", Need(t, "etcd"))
		a.program("/bin/kube-apiserver", Need(t, "kube-apiserver"))
	}

	// Busybox's own shell would prefer its applets to the real ip.
	for _, name := range []string{"sh", "ip", "bridge", "tc", "nft", "ipset", "conntrack", "ethtool", "busybox", "xtables-nft-multi", "xtables-legacy-multi"} {
		a.program("/bin/"+name, Need(t, name))
	}
	a.program("/bin/ipvsadm", Need(t, "ipvsadm"))
	a.program("/sbin/modprobe", Need(t, "modprobe"))
	for _, family := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			a.link("/bin/"+family+suffix, "xtables-nft-multi")
			a.link("/bin/"+family+"-nft"+suffix, "xtables-nft-multi")
			a.link("/bin/"+family+"-legacy"+suffix, "xtables-legacy-multi")
		}
	}
	a.tree("", "/usr/lib/x86_64-linux-gnu/xtables", regexp.MustCompile(""))
	applets, err := exec.Command("busybox", "--list").Output()
	must(t, err)
	for _, name := range strings.Fields(string(applets)) {
		if name != "modprobe" {
			a.link("/bin/"+name, "busybox")
		}
	}
	a.tree(kernelDir, "/lib/modules", regexp.MustCompile(
		`/modules\.[a-z.]+$|/kernel/(net|lib|crypto|arch/x86/crypto|fs/overlayfs|drivers/net/(bonding|vxlan|wireguard))/|/drivers/net/[^/]+$`))
	if vm.NICs {
		a.tree(kernelDir, "/lib/modules", regexp.MustCompile(`/drivers/(virtio|net/ethernet/intel/e1000)/`))
	}
	a.write("TRAILER!!!", 0, nil)
	must(t, a.w.Flush())
	return file.Name()
}

// archive writes cpio's "newc" format. The first entry of a name stands.
type archive struct {
	t    T
	w    *bufio.Writer
	seen map[string]bool
}

func (a *archive) add(name string, mode uint32, data []byte) {
	if !a.seen[name] {
		a.seen[name] = true
		a.add(filepath.Dir(name), unix.S_IFDIR|0o755, nil)
		a.write(name[1:], mode, data)
	}
}

// write leaves errors to Flush.
func (a *archive) write(name string, mode uint32, data []byte) {
	header := "070701"
	for _, field := range []int{len(a.seen), int(mode), 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		header += fmt.Sprintf("%08x", field)
	}
	for _, part := range [][]byte{[]byte(header + name + "\x00"), data} {
		_, _ = a.w.Write(part)
		_, _ = a.w.Write(make([]byte, -len(part)&3))
	}
}

func (a *archive) link(name, target string) { a.add(name, unix.S_IFLNK|0o777, []byte(target)) }

func (a *archive) copy(name, source string) {
	data, err := os.ReadFile(source)
	must(a.t, err)
	a.add(name, unix.S_IFREG|0o755, data)
}

// program adds a program and the libraries that it needs.
func (a *archive) program(name, source string) {
	source, err := filepath.EvalSymlinks(source)
	must(a.t, err)
	a.copy(name, source)
	out, _ := exec.Command("ldd", source).Output() // fails for a static one
	for _, word := range strings.Fields(string(out)) {
		if filepath.IsAbs(word) && !a.seen[word] {
			a.copy(word, word)
		}
	}
}

// tree adds the files under root+dir whose paths match, without root.
func (a *archive) tree(root, dir string, match *regexp.Regexp) {
	must(a.t, filepath.WalkDir(root+dir, func(path string, d fs.DirEntry, err error) error {
		if name := strings.TrimPrefix(path, root); err == nil && !d.IsDir() && match.MatchString(name) {
			a.copy(name, path)
		}
		return err
	}))
}
