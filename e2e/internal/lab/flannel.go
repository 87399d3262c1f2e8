package lab

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// FlannelConflist is where flannel's DaemonSet puts its CNI configuration.
const FlannelConflist = "/etc/cni/net.d/10-flannel.conflist"

// Flannel describes flannel on a node. It is the real one if $K3SNET_PEER_BIN
// holds it, and else e2e/internal/standin over the reference plugins. It needs
// a lab with an API server, and IPv4 or Dual as the stack.
type Flannel struct {
	// Backend is that object of net-conf.json. Nil means vxlan.
	Backend  map[string]any
	NFTables bool
	// CNIVersion replaces that of FlannelCNIConf; flannel's own manifest has 0.3.1.
	CNIVersion string
	// StandIn does without the real one.
	StandIn bool
	// Args are added to those of flannel's manifest.
	Args []string
}

var standIn = sync.OnceValues(func() (string, error) { return build("e2e/internal/standin") })

// Real reports whether f runs the real flanneld.
func (f Flannel) Real() bool {
	dir := os.Getenv(peerVar)
	_, err := os.Stat(filepath.Join(dir, "flanneld"))
	return !f.StandIn && dir != "" && err == nil
}

// Binary returns the path of "flanneld", or of a plugin of FlannelPlugins.
func (f Flannel) Binary(t T, name string) string {
	t.Helper()
	switch {
	case f.Real():
		return Peer(t, name)
	case !strings.HasPrefix(name, "flannel"):
		return ReferencePlugin(t, name)
	}
	path, err := standIn()
	must(t, err)
	return path
}

// FlannelPlugins are the CNI binaries that flannel's conflist runs.
var FlannelPlugins = []string{"flannel", "bridge", "host-local", "portmap", "bandwidth"}

// NetConf returns net-conf.json for a cluster with the lab's pod ranges.
func (f Flannel) NetConf(s Stack) string {
	conf := map[string]any{"Network": "10.42.0.0/16", "EnableNFTables": f.NFTables, "Backend": f.Backend}
	if f.Backend == nil {
		conf["Backend"] = map[string]any{"Type": "vxlan"}
	}
	if slices.Contains(s.Pods(), V6) {
		conf["EnableIPv6"], conf["IPv6Network"] = true, "fd00:42::/56"
	}
	text, _ := json.Marshal(conf) // plain data cannot fail
	return string(text)
}

// FlannelCNIConf is the chain that k3s gives flannel: the stock one with shaping.
const FlannelCNIConf = `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
  {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
  {"type": "portmap", "capabilities": {"portMappings": true}},
  {"type": "bandwidth", "capabilities": {"bandwidth": true}}]}`

func (f Flannel) cniConf() string {
	return strings.Replace(FlannelCNIConf, "1.0.0", cmp.Or(f.CNIVersion, "1.0.0"), 1)
}

// PrepareForFlannel sets the sysctls that flannel expects of its host, and
// installs the plugins.
func (n *Node) PrepareForFlannel(f Flannel) {
	l := n.Lab
	l.T.Helper()
	Need(l.T, "iptables")
	if !n.Exists("/proc/sys/net/bridge") {
		KernelLacks(l.T, "br_netfilter, which flannel needs")
	}
	for _, key := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding", "bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"} {
		n.SetSysctl("net/"+key, "1")
	}
	for _, name := range FlannelPlugins {
		l.Must(copyBinary(f.Binary(l.T, name), n.Path("/opt/cni/bin/"+name)))
	}
}

// StartFlannel does on a node what flannel's DaemonSet does, and waits until
// flanneld is ready. Stopping the process leaves flannel's state in place.
func (n *Node) StartFlannel(f Flannel) *Process {
	l := n.Lab
	l.T.Helper()
	n.PrepareForFlannel(f)
	n.WriteFile("/etc/kube-flannel/net-conf.json", f.NetConf(l.Options.Stack))
	// flanneld crashes on a Node with no annotations; a kubelet sets this one.
	l.API.PatchNode(n.Name, `{"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}}`)
	n.WriteFile(FlannelConflist, f.cniConf())
	const flanneld = "/opt/cni/flanneld"
	l.Must(copyBinary(f.Binary(l.T, "flanneld"), n.Path(flanneld)))
	p := n.Start(Cmd{
		// flannel's rights are ours.
		Args: append([]string{flanneld, "--ip-masq", "--kube-subnet-mgr", "--healthz-port=8081", "--kubeconfig-file=" + l.API.DaemonKubeconfig()}, f.Args...),
		Env:  []string{"NODE_NAME=" + n.Name},
		Caps: []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW},
	})
	l.Eventually("flanneld on "+n.Name+" is ready", func() error {
		if !p.Running() {
			l.T.Fatalf("flanneld on %s has ended", n.Name)
		}
		_, err := n.Get("http://127.0.0.1:8081/readyz")
		return err
	})
	return p
}
