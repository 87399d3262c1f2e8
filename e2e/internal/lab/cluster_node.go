package lab

import (
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

//go:embed cluster_init.sh
var nodeInit string

// No negative OOM scores: without CAP_SYS_RESOURCE they keep every sandbox
// from starting.
const (
	containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + PauseImage + `"
  restrict_oom_score_adj = true
  disable_apparmor = true
`
	// The kubelet is open to all, which is safe only inside the sandbox.
	kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
nodeStatusUpdateFrequency: 3s
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
volumePluginDir: /var/lib/kubelet/volumeplugins
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%", nodefs.inodesFree: "0%"}
`
	// The conntrack table's size is the whole machine's.
	proxyConfig = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: %q}
mode: %s
clusterCIDR: %q
oomScoreAdj: 0
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
`
)

func (c *Cluster) startNode(n *Node) {
	c.T.Helper()
	n.WriteFile("/run/lab/init.sh", nodeInit)
	n.WriteFile("/run/lab/containerd.toml", containerdConfig)
	n.WriteFile("/run/lab/kubelet.yaml", kubeletConfig)
	n.WriteFile("/run/lab/proxy.yaml",
		fmt.Sprintf(proxyConfig, c.API.Kubeconfig("system:kube-proxy"), c.options.ProxyMode, c.options.Stack.ClusterCIDR()))
	groups, err := newCgroups()
	c.T.Cleanup(func() {
		if err := groups.remove(); err != nil {
			c.T.Errorf("%s: %v", n.Name, err)
		}
	})
	c.Must(err)
	var addrs []string
	for _, p := range n.Addrs {
		addrs = append(addrs, p.Addr().String())
	}

	// The process waits at the gate until it is in its cgroups, which then
	// become the root of its cgroup namespace.
	c.Must(unix.Mkfifo(n.Path("/run/lab/gate"), 0o600))
	gate, err := os.OpenFile(n.Path("/run/lab/gate"), os.O_RDWR, 0)
	c.Must(err)
	n.own(gate)
	process := n.Start(Cmd{
		Args: []string{"sh", "-ec", "read -r _ </run/lab/gate; exec unshare --cgroup sh /run/lab/init.sh"},
		Env: []string{
			"CGROUPS=" + groups.mounts(), "NODE_IP=" + strings.Join(addrs, ","),
			"NODE_KUBECONFIG=" + c.API.Kubeconfig("system:node:"+n.Name),
			fmt.Sprint("HIDE_IPTABLES=", slices.Contains(c.options.NoIPTables, n.Name)),
		},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
	})
	c.T.Cleanup(process.Kill)
	c.inits[n] = process
	c.Must(groups.add(process.Pid))
	_, err = gate.WriteString("\n")
	c.Must(err)
	n.Start(Cmd{Args: []string{"kube-proxy", "--config=/run/lab/proxy.yaml"}})
}
