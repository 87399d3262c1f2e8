package lab

import (
	"fmt"
	"slices"
	"strings"
)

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
clusterDNS: [` + DNSAddress + `]
clusterDomain: cluster.local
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
	n.WriteFile("/run/lab/containerd.toml", containerdConfig)
	n.WriteFile("/run/lab/kubelet.yaml", kubeletConfig)
	n.WriteFile("/run/lab/proxy.yaml",
		fmt.Sprintf(proxyConfig, c.API.Kubeconfig("system:kube-proxy"), c.options.ProxyMode, c.options.Stack.ClusterCIDR()))
	var addrs []string
	for _, p := range n.Addrs {
		addrs = append(addrs, p.Addr().String())
	}
	c.inits[n] = n.startInit("kubelet", "NODE_IP="+strings.Join(addrs, ","),
		"NODE_KUBECONFIG="+c.API.Kubeconfig("system:node:"+n.Name),
		fmt.Sprint("HIDE_IPTABLES=", slices.Contains(c.options.NoIPTables, n.Name)))
	if c.options.ProxyMode != "none" {
		c.StartProxy(n)
	}
}

// StartProxy starts a node's kube-proxy.
func (c *Cluster) StartProxy(n *Node) {
	c.proxies[n] = n.Start(Cmd{Args: []string{"kube-proxy", "--config=/run/lab/proxy.yaml"}})
}

// StopProxy kills it. Its rules stay.
func (c *Cluster) StopProxy(n *Node) { c.proxies[n].Kill() }
