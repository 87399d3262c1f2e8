package goapi

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const self = "k3snet.io/k3snet/"

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("go list %v: %v", args, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestDecisionsNeedNeitherKernelNorAPI(t *testing.T) {
	impure := regexp.MustCompile(`netlink|nftables|iptables|^k8s\.io/|^net/http|^os/exec|/internal/kernel|/internal/pods`)
	for _, pure := range []string{"daemon/internal/plan", "daemon/internal/takeover"} {
		for _, dependency := range goList(t, "-deps", self+pure) {
			if impure.MatchString(dependency) {
				t.Errorf("%s depends on %s", pure, dependency)
			}
		}
	}
}

func TestLoopKnowsNoPart(t *testing.T) {
	for _, dependency := range goList(t, "-deps", self+"daemon/internal/loop") {
		if regexp.MustCompile(`/daemon/internal/(dataplane|cluster|takeover|probe|host)`).MatchString(dependency) {
			t.Errorf("the loop depends on %s", dependency)
		}
	}
}

// The runtime starts the plugin for every pod, and pays for all that is linked in.
func TestPluginStaysSmall(t *testing.T) {
	allowed := []string{
		"github.com/containernetworking/cni", "github.com/containernetworking/plugins", "github.com/google/nftables",
		"github.com/google/renameio/v2", "github.com/mdlayher/netlink", "github.com/mdlayher/socket", "github.com/vishvananda/netlink",
		"github.com/vishvananda/netns", "go4.org/netipx", "golang.org/x/net", "golang.org/x/sync", "golang.org/x/sys", "golang.org/x/text",
		"k3snet.io/k3snet",
	}
	for _, line := range goList(t, "-deps", "-f", "{{.ImportPath}} {{with .Module}}{{.Path}}{{end}}", self+"plugins/k3snet") {
		path, module, _ := strings.Cut(line, " ")
		heavy := path == "net/http" || path == "crypto/tls" || strings.HasPrefix(path, self+"daemon")
		if heavy || module != "" && !slices.Contains(allowed, module) {
			t.Errorf("the plugin links %s", path)
		}
	}
}

// Every node pays for what the daemon links, so the way into pods is the kubectl plugin's alone.
func TestDaemonLinksNoneOfTheKubectlPlugin(t *testing.T) {
	heavy := regexp.MustCompile(`^k8s\.io/api/|remotecommand|websocket|/cli/(remote|overview|checkup|bundle)$`)
	for _, dependency := range goList(t, "-deps", self+"daemon/k3snet-daemon") {
		if heavy.MatchString(dependency) {
			t.Errorf("the daemon links %s", dependency)
		}
	}
}

func TestOnlyTheKernelLayerSpeaksNetlink(t *testing.T) {
	transport := regexp.MustCompile(`github\.com/(vishvananda/netlink|mdlayher/netlink|google/nftables|coreos/go-iptables/iptables)[ \]]`)
	for _, line := range goList(t, "-f", "{{.ImportPath}} {{.Imports}}", self+"daemon/...", self+"internal/...", self+"pkg/...", self+"plugins/...") {
		path, imports, _ := strings.Cut(line, " ")
		if found := transport.FindString(imports); found != "" && !strings.HasPrefix(path, self+"internal/kernel") {
			t.Errorf("%s imports %s", path, found)
		}
	}
}
