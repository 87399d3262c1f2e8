package lab

import (
	"net/netip"
	"strconv"
)

// Where k3s keeps CNI configurations and plugins, while its own flannel is on.
const (
	K3sConfDir = "/var/lib/rancher/k3s/agent/etc/cni/net.d"
	K3sBinDir  = "/var/lib/rancher/k3s/data/cni"
)

// PolicyPort is the port to which K3s's NetworkPolicy admits nobody.
const PolicyPort = 7001

// K3s does to a node's network what k3s does, by the facts in its source.
type K3s struct {
	*Node
	// IPTables comes before the names iptables-save and the like. It may name
	// the directory of an older version.
	IPTables string
	flanneld *Process
}

// Start is that of the service. With no flannel it has --flannel-backend=none.
// Pods that run go on.
func (k *K3s) Start(flannel *Flannel) {
	l := k.Lab
	l.T.Helper()
	if k.flanneld != nil {
		k.flanneld.Kill()
	}
	k.Forward()
	k.ConfDir, k.BinDir = defaultConfDir, defaultBinDir
	if flannel != nil {
		k.ConfDir, k.BinDir = K3sConfDir, K3sBinDir
		k.PrepareForFlannel(*flannel)
		k.WriteFile(K3sConfDir+"/10-flannel.conflist", flannel.cniConf())
		k.flanneld = k.launchFlanneld(*flannel, "/var/lib/rancher/k3s/agent/etc/flannel/net-conf.json")
		k.WaitFlannel(k.flanneld, Patience)
	}
	k.SyncPolicy()
}

func (k *K3s) eachIPTables(script string) {
	k.Lab.T.Helper()
	for _, tool := range only(k.Lab.Families(), "iptables", "ip6tables") {
		k.Sh("t=%s; %s", k.IPTables+tool, script)
	}
}

// SyncPolicy is a pass of the NetworkPolicy controller, which saves the table
// filter, puts in its own chain and restores the whole.
func (k *K3s) SyncPolicy() {
	k.Lab.T.Helper()
	k.eachIPTables(`$t -N KUBE-ROUTER-FORWARD 2>/dev/null && $t -I FORWARD -j KUBE-ROUTER-FORWARD
		saved=$($t-save -t filter | grep -v -e '^-A KUBE-ROUTER-FORWARD' -e ^COMMIT -e '^#')
		printf '%s\n' "$saved" '-A KUBE-ROUTER-FORWARD -p tcp --dport ` + strconv.Itoa(PolicyPort) + ` -j REJECT' COMMIT |
			$t-restore -T filter`)
}

// AddServiceLB adds an svclb pod, which takes the host ports 80 and 443 and passes them on to backend's Port.
func (k *K3s) AddServiceLB(backend *Pod) *Pod {
	l := k.Lab
	l.T.Helper()
	p := k.NewPod("svclb")
	p.Runtime.CapabilityArgs["portMappings"] = []map[string]any{
		{"hostPort": 80, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 443, "containerPort": 443, "protocol": "tcp"},
	}
	l.Must(p.Add())
	p.Forward()
	for _, f := range l.Families() {
		p.Sh(`%[1]s -t nat -A PREROUTING -p tcp -m multiport --dports 80,443 -j DNAT --to %s; %[1]s -t nat -A POSTROUTING -j MASQUERADE`,
			only([]Family{f}, "iptables", "ip6tables")[0], netip.AddrPortFrom(backend.IP(f), Port))
	}
	return p
}

// KillAll has the effect of k3s-killall.sh: all pods die with no DEL, the
// daemon's among them, and what goes is chosen by flannel's and Kubernetes's names.
func (k *K3s) KillAll() {
	k.Lab.T.Helper()
	k.KillDaemon()
	if k.flanneld != nil {
		k.flanneld.Kill()
	}
	for _, p := range k.Pods() {
		p.Destroy()
	}
	k.probes = nil
	k.Sh(`for link in $(ls /sys/class/net/cni0/brif) cni0 flannel.1 flannel-v6.1 flannel-wg flannel-wg-v6; do ip link del $link || true; done
		rm -rf /var/lib/cni`)
	k.eachIPTables(`$t-save | sed -e /KUBE-/d -e /CNI-/d -e /flannel/Id | $t-restore`)
}
