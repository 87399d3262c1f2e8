package lab

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
)

const (
	binVar     = "K3SNET_BIN"         // folder with the three programs, in place of building them
	raceVar    = "K3SNET_RACE_DAEMON" // a daemon built with -race, for StartDaemon
	peerVar    = "K3SNET_PEER_BIN"    // folder with other projects' binaries
	leftOutVar = "K3SNET_LEFT_OUT"    // file that collects the skips
)

// Root returns the top of the source tree, or the working directory outside one.
var Root = sync.OnceValue(func() string {
	wd, _ := os.Getwd()
	for dir := wd; dir != "/" && dir != "."; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	return wd
})

var binaries = map[string]func() (string, error){
	"k3snet":         sync.OnceValues(func() (string, error) { return build("plugins/k3snet") }),
	"k3snet-daemon":  sync.OnceValues(func() (string, error) { return build("daemon/k3snet-daemon") }),
	"kubectl-k3snet": sync.OnceValues(func() (string, error) { return build("daemon/kubectl-k3snet") }),
}

var raceDaemon = sync.OnceValues(func() (string, error) { return stage(os.Getenv(raceVar), "race") })

// Binary returns the path of the static "k3snet", "k3snet-daemon" or "kubectl-k3snet",
// valid on every node. Each is built at most once per run.
func Binary(t T, name string) string {
	t.Helper()
	needSandbox(t)
	path, err := binaries[name]()
	must(t, err)
	return path
}

func build(pkg string) (string, error) {
	if dir := os.Getenv(binVar); dir != "" && !strings.HasPrefix(pkg, "e2e/") {
		return stage(filepath.Join(dir, filepath.Base(pkg)), "bin")
	}
	// A lasting place spares the next run the linking.
	out := filepath.Join(Root(), "bin", "lab", filepath.Base(pkg))
	cmd := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", out, "./"+pkg)
	cmd.Dir = Root()
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if text, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("go build ./%s: %w\n%s", pkg, err, text)
	}
	return stage(out, "bin")
}

// stage copies a binary to where a process with no right to override file
// modes can run it, and where no later build changes it.
func stage(src, dir string) (string, error) {
	dst := filepath.Join(scratch, dir, filepath.Base(src))
	return dst, copyBinary(src, dst)
}

func copyBinary(src, dst string) error {
	data, err := os.ReadFile(src)
	if err != nil {
		return err
	}
	return writeFile(dst, data, 0o755)
}

// staged holds, by its source, a function that returns a binary's one copy.
var staged sync.Map

// linkBinary is copyBinary for large programs that many nodes get and none changes.
func linkBinary(src, dst string) error {
	once, _ := staged.LoadOrStore(src, sync.OnceValues(func() (string, error) { return stage(src, filepath.Join("staged", src)) }))
	path, err := once.(func() (string, error))()
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(dst), 0o755), os.RemoveAll(dst)); err != nil {
		return err
	}
	return os.Link(path, dst)
}

// writeFile replaces a file at one stroke, and makes its directory.
func writeFile(path string, data []byte, mode os.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	tmp := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".lab")
	// A child forked meanwhile would hold the file open for writing, and
	// running it would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	err := os.WriteFile(tmp, data, mode)
	syscall.ForkLock.RUnlock()
	if err != nil {
		return err
	}
	return os.Rename(tmp, path)
}

// Need returns the path of a program. Without it the test is left out.
func Need(t T, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		LeaveOut(t, "needs "+program)
	}
	return path
}

// ReferencePlugin returns the path of a reference CNI plugin, such as "bridge".
func ReferencePlugin(t T, name string) string {
	t.Helper()
	for _, dir := range []string{"/usr/lib/cni", "/usr/libexec/cni", filepath.Join(Root(), ".tools", "bin")} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path
		}
	}
	LeaveOut(t, "needs the reference CNI plugins")
	return ""
}

// Peer returns the path of another project's binary, such as "flanneld".
// Without it the test is skipped, also in CI.
func Peer(t T, name string) string {
	t.Helper()
	dir := os.Getenv(peerVar)
	path := filepath.Join(dir, name)
	if _, err := os.Stat(path); dir == "" || err != nil {
		skip(t, fmt.Sprintf("needs %s in $%s", name, peerVar))
	}
	return path
}

// KernelLacks skips a test that this kernel cannot run, also in CI.
func KernelLacks(t T, feature string) {
	t.Helper()
	skip(t, "this kernel lacks "+feature)
}

// LeaveOut skips the test for want of something that CI must have. There it
// fails instead.
func LeaveOut(t T, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s, and in CI nothing may be left out", why)
	}
	skip(t, why)
}

func needSandbox(t T) {
	t.Helper()
	if errNoSandbox != nil {
		LeaveOut(t, errNoSandbox.Error())
	}
}

var leftOut = struct {
	sync.Mutex
	tests map[string][]string // by reason
}{tests: map[string][]string{}}

func skip(t T, why string) {
	t.Helper()
	name, _, _ := strings.Cut(t.Name(), "/")
	leftOut.Lock()
	if !slices.Contains(leftOut.tests[why], name) {
		leftOut.tests[why] = append(leftOut.tests[why], name)
	}
	leftOut.Unlock()
	t.Skipf("%s", why)
}

// reportLeftOut can write to a file because go test hides what a passing
// package prints.
func reportLeftOut() {
	out := os.Stderr
	if f, err := os.OpenFile(os.Getenv(leftOutVar), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		defer func() { _ = f.Close() }()
		out = f
	}
	for _, why := range slices.Sorted(maps.Keys(leftOut.tests)) {
		tests := leftOut.tests[why]
		slices.Sort(tests)
		if len(tests) > 4 {
			tests = append(tests[:3:3], fmt.Sprintf("and %d more", len(tests)-3))
		}
		_, _ = fmt.Fprintf(out, "left out, %s: %s\n", why, strings.Join(tests, ", "))
	}
}
