package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	gocni "github.com/containerd/go-cni"
	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/cri-o/ocicni/pkg/ocicni"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const ourConflist = "/etc/cni/net.d/05-k3snet.conflist"

// runtimeNode has a running daemon, and so the generated conflist.
func runtimeNode(t *testing.T) *pluginNode {
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	return &pluginNode{Node: l.Nodes[0], t: t}
}

// wantWeb wants the pod behind host port 8080, in both families.
func (n *pluginNode) wantWeb(p *lab.Pod) {
	n.t.Helper()
	for _, f := range n.Lab.Families() {
		got, err := n.Lab.Outside.TCP(n.IP(f), 8080)
		if err != nil || got.Server != p.Name {
			n.t.Fatalf("the %s host port gave %+v, %v", f, got, err)
		}
	}
}

func TestThroughContainerdsLibrary(t *testing.T) {
	t.Parallel()
	n := runtimeNode(t)
	n.Sh("cp /opt/cni/bin/k3snet /opt/cni/bin/loopback")
	p := n.NewPod("web")
	id, netns := p.Runtime.ContainerID, p.Runtime.NetNS
	options := []gocni.NamespaceOpts{
		gocni.WithLabels(map[string]string{"IgnoreUnknown": "1", "K8S_POD_NAME": p.Name, "K8S_POD_INFRA_CONTAINER_ID": id}),
		gocni.WithCapabilityPortMap([]gocni.PortMapping{{HostPort: 8080, ContainerPort: lab.Port, Protocol: "tcp"}}),
		gocni.WithCapabilityBandWidth(gocni.BandWidth{IngressRate: 1e9, IngressBurst: 1<<32 - 1}),
	}
	cni, err := gocni.New(gocni.WithMinNetworkCount(2))
	n.Lab.Must(err)
	n.Must(func() error { return errors.Join(cni.Load(gocni.WithLoNetwork, gocni.WithDefaultConf), cni.Status()) })
	// Setup would call the plugins on other threads, outside the node.
	var result *gocni.Result
	n.Must(func() (err error) { result, err = cni.SetupSerially(t.Context(), id, netns, options...); return err })
	if ips := result.Interfaces["eth0"].IPConfigs; len(ips) != 2 || ips[0].IP.String() != "10.42.1.2" {
		t.Errorf("eth0 has %v", ips)
	}
	n.wantWeb(p)
	n.Must(func() error { return cni.Remove(t.Context(), id, netns, options...) })
	n.wantNoPods()
}

func TestThroughCRIOsLibrary(t *testing.T) {
	t.Parallel()
	n := runtimeNode(t)
	var cni ocicni.CNIPlugin
	// As Multus's calls, these do not show in CRI-O's cache.
	behindMultus, dead := n.AddPod("behind-multus"), n.AddPod("dead")
	n.Must(func() (err error) {
		cni, err = ocicni.InitCNINoInotify("", "/etc/cni/net.d", "/var/lib/crio-cache", "/opt/cni/bin")
		return err
	})
	n.Sh("mkdir -p /var/lib/crio-cache/results")
	n.crash(dead)
	n.Must(func() error {
		return cni.GC(t.Context(), []*ocicni.PodNetwork{{ID: behindMultus.Runtime.ContainerID, Networks: []ocicni.NetAttachment{{Name: "multus"}}}})
	})
	n.wantLeases(behindMultus)
	n.Lab.Must(errors.Join(behindMultus.Check(), n.Ping(behindMultus.IP(lab.V4))))

	p := n.NewPod("web")
	pod := ocicni.PodNetwork{
		Name: p.Name, Namespace: "default", ID: p.Runtime.ContainerID, NetNS: p.Runtime.NetNS,
		RuntimeConfig: map[string]ocicni.RuntimeConfig{"cbr0": {
			PortMappings: []ocicni.PortMapping{{HostPort: 8080, ContainerPort: lab.Port, Protocol: "tcp"}},
			Bandwidth:    &ocicni.BandwidthConfig{EgressRate: 1e9, EgressBurst: 1<<32 - 1},
		}},
	}
	n.Must(cni.Status)
	n.Must(func() error { _, err := cni.SetUpPod(pod); return err })
	// A list that names pods is taken at its word.
	n.Must(func() error { return cni.GC(t.Context(), []*ocicni.PodNetwork{{ID: pod.ID}}) })
	n.wantWeb(p)
	n.Must(func() error { _, err := cni.GetPodNetworkStatus(pod); return err })
	n.Must(func() error { return cni.TearDownPod(pod) })
	n.wantNoPods()
}

// Runtimes turn a failed STATUS into NotReady, which evicts the pods.
func TestStatusHoldsOnceTheNodeHasServed(t *testing.T) {
	t.Parallel()
	n := runtimeNode(t)
	l, p := n.Lab, n.AddPod("running")
	l.WaitMesh()
	nodes, err := os.ReadFile(l.NodesFile())
	l.Must(err)
	setNodes := func(text, want string) {
		l.Must(errors.Join(os.WriteFile(l.NodesFile()+".new", []byte(text), 0o644), os.Rename(l.NodesFile()+".new", l.NodesFile())))
		l.Eventually("node.json says "+want, func() error {
			if got := n.ReadFile("/run/k3snet/node.json"); !strings.Contains(got, want) {
				return errors.New(got)
			}
			return nil
		})
	}
	for _, pod := range n.Pods() {
		l.Must(pod.Del())
	}
	setNodes("nodes: [{name: other, addresses: [192.168.77.99], podCIDRs: [10.42.1.0/24]}]", `"ready":false`)
	l.Must(n.status())
	wantCNIError(t, n.call("ADD", n.conf(keys{"daemonWaitSeconds": 0}), p), types.ErrTryAgainLater, "not ready")

	setNodes(string(nodes), `"ready":true`)
	l.Must(p.Add())
	n.KillDaemon()
	n.Sh("rm /run/k3snet/node.json")
	l.Must(errors.Join(n.status(), p.Del()))
	wantCNIError(t, n.status(), 50, "has not run")
}

// The tuning plugin stands in for a mesh's, behind a script that knows only 1.0.0.
func TestOlderPluginCanBeAppended(t *testing.T) {
	t.Parallel()
	n := runtimeNode(t)
	n.InstallPlugin(lab.ReferencePlugin(t, "tuning"))
	n.WriteFile("/opt/cni/bin/mesh", "#!/bin/sh\nconf=$(cat)\necho \"$conf\" | grep -q '\"1\\.1\\.0\"' && exit 1\necho \"$conf\" | /opt/cni/bin/tuning\n")
	n.Sh("chmod +x /opt/cni/bin/mesh")
	for _, args := range [][]string{nil, {"--cni-conf-file=/etc/own.conflist"}} {
		n.WriteFile("/etc/own.conflist", `{"cniVersion": "1.0.0", "cniVersions": ["1.1.0"], "name": "cbr0", "plugins": [{"type": "k3snet"`+"\n    }\n]}")
		n.RestartDaemon(args...)
		n.WriteFile(ourConflist, strings.Replace(n.ReadFile(ourConflist), "    }\n", `}, {"type": "mesh", "mtu": 1300}`, 1))
		p := n.NewPod("meshed")
		n.Lab.Eventually("a pod starts", func() error { _ = p.Del(); return p.Add() })
		if p.MTU() != 1300 {
			t.Errorf("with %q the appended plugin did not run:\n%s", args, n.ReadFile(ourConflist))
		}
	}
}

func TestPodsReachTheClusterWithoutTheirDefaultRoute(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual})
	n1, far := l.Nodes[0], l.Nodes[1].Pod()
	earlier := n1.AddPod("earlier")
	n1.RestartDaemon("--cluster-cidr=" + lab.Dual.ClusterCIDR() + ",10.50.0.0/16")
	l.WaitMesh()
	p := n1.AddPod("p")
	l.Must(errors.Join(earlier.Check(), p.Check()))
	var got []string
	for _, r := range p.Result.Routes {
		got = append(got, fmt.Sprint(&r.Dst, " via ", r.GW))
	}
	want := "[0.0.0.0/0 via 10.42.1.1 10.42.0.0/16 via 10.42.1.1 10.50.0.0/16 via 10.42.1.1 ::/0 via fd00:42:0:1::1 fd00:42::/56 via fd00:42:0:1::1]"
	if fmt.Sprint(got) != want {
		t.Errorf("the result has the routes\n%s, want\n%s", got, want)
	}
	p.Sh("ip link add vpn0 up type veth; ip route replace default dev vpn0; ip -6 route del default")
	for _, f := range l.Families() {
		l.Must(p.SeenAs(far.IP(f), p.IP(f)))
	}
	p.Sh("ip route del 10.42.0.0/16")
	wantCNIError(t, p.Check(), 100, "lacks the route to 10.42.0.0/16 via 10.42.1.1")
}

func TestUplinkOfTheLeastUsualMTU(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
	for _, n := range l.Nodes {
		n.Sh("ip link set eth0 mtu 576")
	}
	l.StartDaemons()
	l.WaitMesh()
	a, b := l.Nodes[0].Pod(), l.Nodes[1].Pod()
	if a.MTU() != 526 {
		t.Errorf("the pods' MTU is %d", a.MTU())
	}
	l.Must(errors.Join(a.PingSize(b.IP(lab.V4), 526), a.Bulk(b.IP(lab.V4), 1<<20), a.Check()))
}

// The reference plugins start a pod in each of these cases.
func TestPluginPutsUpWithOddities(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	n.AddPod("first")
	n.Sh("ip tuntap add tap0 mode tap; ip link set tap0 master cni0; ip addr add 192.0.2.1/24 dev cni0")
	p := n.addWith("web", keys{"portMappings": []keys{
		{"hostPort": 8080, "containerPort": lab.Port},
		{"hostPort": 8080, "containerPort": 1, "hostIP": "0.0.0.0"},
		{"hostPort": 8081, "containerPort": 1, "hostIP": "::1"},
	}})
	n.wantWeb(p)
	n.Lab.Must(errors.Join(p.Check(), p.Ping(netip.MustParseAddr("192.0.2.1"))))

	// Late in a chain of the oldest format, loopback passes the pod's address on.
	n.Sh("cp /opt/cni/bin/k3snet /opt/cni/bin/loopback")
	old := n.NewPod("old")
	var err error
	old.Conf, err = libcni.NetworkConfFromBytes([]byte(n.json(keys{"cniVersion": "0.2.0", "name": "cbr0", "plugins": []keys{n.entry, {"type": "loopback"}}})))
	n.Lab.Must(errors.Join(err, old.Add()))
	if got := fmt.Sprint(old.Addrs); got != "[10.42.1.4/24 fd00:42:0:1::4/64]" {
		t.Errorf("the result has %s", got)
	}
}

func TestOwnConflistThatCallsFlannelsPlugin(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Args: []string{"--cluster-cidr=10.42.0.0/16"}})
	n, far := l.Nodes[0], l.Nodes[1].Pod()
	n.PrepareForFlannel(lab.Flannel{})
	own := func(more string) string {
		return `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [{"type": "flannel", "delegate": {"bridge": "kube0", "isDefaultGateway": true` + more + `}}]}`
	}
	check := func() {
		t.Helper()
		p := n.AddPod("p")
		l.Eventually("the pod is reached", func() error { return far.Ping(p.IP(lab.V4)) })
		if status, err := n.Status(); err != nil || n.Link("cni0") != nil || !strings.Contains(status, "kube0") {
			t.Errorf("cni0 is %v, and the status %s, %v", n.Link("cni0"), status, err)
		}
	}
	n.WriteFile("/etc/own.conflist", own(""))
	n.RestartDaemon("--flannel-cni-conf=/etc/own.conflist")
	check()
	n.StopDaemon()
	wantRefusal(n, 2, "puts the pods on the bridge kube0, but bridge is br7", l.SourceFlag(), "--flannel-cni-conf=/etc/own.conflist", "--bridge=br7")

	n.Args = []string{"--mode=custom"}
	n.StartDaemon()
	check()
	n.WriteFile(ourConflist, own(`, "mtu": 1500`))
	const fix = `its pods get the MTU 1500, where 1450 fits`
	n.WaitLog(fix)
	if got, _ := n.Command("doctor"); !strings.Contains(got.Stdout, fix) {
		t.Errorf("doctor says\n%s", got.Stdout)
	}
}
