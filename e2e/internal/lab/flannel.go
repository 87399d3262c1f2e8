package lab

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// FlannelConflist is where flannel's DaemonSet puts its CNI configuration.
const FlannelConflist = "/etc/cni/net.d/10-flannel.conflist"

// FlannelNetConf is where that DaemonSet mounts flanneld's configuration.
const FlannelNetConf = "/etc/kube-flannel/net-conf.json"

// Flannel describes flannel on a node. It is the real one if $K3SNET_PEER_BIN
// holds it, and else e2e/internal/standin over the reference plugins. It needs
// a lab with an API server, and any stack but DualOnIPv4.
type Flannel struct {
	// Backend is that object of net-conf.json. Nil means vxlan.
	Backend  map[string]any
	NFTables bool
	// Networks replace the lab's cluster CIDRs, IPv4 first.
	Networks [2]string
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
	conf := map[string]any{"Network": cmp.Or(f.Networks[0], "10.42.0.0/16"), "EnableNFTables": f.NFTables, "Backend": f.Backend}
	if s == IPv6 {
		conf["EnableIPv4"] = false
		delete(conf, "Network")
	}
	if f.Backend == nil {
		conf["Backend"] = map[string]any{"Type": "vxlan"}
	}
	if slices.Contains(s.Pods(), V6) {
		conf["EnableIPv6"], conf["IPv6Network"] = true, cmp.Or(f.Networks[1], "fd00:42::/56")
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
		l.Must(linkBinary(f.Binary(l.T, name), n.Path(n.BinDir+"/"+name)))
	}
}

// StartFlannel does on a node what flannel's DaemonSet does, and waits until
// flanneld is ready. Stopping the process leaves flannel's state in place.
func (n *Node) StartFlannel(f Flannel) *Process {
	n.Lab.T.Helper()
	n.PrepareForFlannel(f)
	p := n.LaunchFlannel(f)
	n.WaitFlannel(p, Patience)
	return p
}

// LaunchFlannel starts flanneld on a node that is prepared, and does not wait for it.
func (n *Node) LaunchFlannel(f Flannel) *Process {
	n.Lab.T.Helper()
	n.WriteFile(FlannelConflist, f.cniConf())
	return n.launchFlanneld(f, FlannelNetConf)
}

func (n *Node) launchFlanneld(f Flannel, netConf string) *Process {
	l := n.Lab
	l.T.Helper()
	n.WriteFile(netConf, f.NetConf(l.Options.Stack))
	// flanneld crashes on a Node with no annotations; a kubelet sets this one.
	l.API.PatchNode(n.Name, `{"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}}`)
	const flanneld = "/opt/cni/flanneld"
	l.Must(linkBinary(f.Binary(l.T, "flanneld"), n.Path(flanneld)))
	args := []string{flanneld, "--ip-masq", "--kube-subnet-mgr", "--healthz-port=8081", "--net-config-path=" + netConf}
	return n.Start(Cmd{
		// flannel's rights are ours.
		Args: slices.Concat(args, []string{"--kubeconfig-file=" + l.API.DaemonKubeconfig()}, f.Args),
		Env:  []string{"NODE_NAME=" + n.Name},
		Caps: []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW},
	})
}

// WaitFlannel waits until flanneld is ready.
func (n *Node) WaitFlannel(flanneld *Process, limit time.Duration) {
	l := n.Lab
	l.T.Helper()
	l.Within(limit, "flanneld on "+n.Name+" is ready", func() error {
		if !flanneld.Running() {
			l.T.Fatalf("flanneld on %s has ended: %s", n.Name, tail(flanneld.Log(), 1))
		}
		_, err := n.Get("http://127.0.0.1:8081/readyz")
		return err
	})
}
