package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/podnet"
)

func (n *pluginNode) list() (pods []podnet.Pod) {
	n.t.Helper()
	n.Must(func() (err error) { pods, err = podnet.List(); return err })
	return pods
}

// wantPodTraffic waits, since links come up a moment after they are told to.
func (n *pluginNode) wantPodTraffic(a, b *lab.Pod) {
	n.t.Helper()
	for _, f := range n.Lab.Families() {
		a.WaitReach(b.IP(f), n.IP(f))
		n.WaitReach(b.IP(f))
	}
}

func TestRepairPods(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	node := n.playDaemon(func(node *podnet.Node) { node.HairpinMode = "promiscuous-bridge" })
	n.repair(node, "bridge")
	a, b := n.addWith("a", loaded(8080)), n.AddPod("b")
	n.repair(node)
	healthy := n.Snapshot().Without(`^nft .*(elements|comment "veth)|^qdisc ingress`)
	for _, c := range [][2]string{
		{"ip link del cni0", "bridge"},
		{"ip link set cni0 down", "bridge"},
		{"ip addr flush dev cni0", "bridge"},
		{"ip route flush dev cni0; ip -6 route del fd00:42:0:1::/64", "bridge"},
		{"ip addr add 10.42.9.1/24 dev cni0", "bridge"},
		{"ip link set cni0 address 02:00:00:00:00:77", "bridge"},
		{"ip link set cni0 mtu 1000", "bridge"},
		{"ip link set cni0 promisc off type bridge nf_call_ip6tables 0", "bridge"},
		{"echo 2 >/proc/sys/net/ipv6/conf/cni0/accept_ra", "bridge"},
		{"nft flush ruleset bridge", "bridge"},
		{"ip link set $veth nomaster", "port"},
		{"ip link set $veth down", "port"},
		{"ip link set $veth mtu 1300", "port"},
		{"bridge link set dev $veth hairpin off", "port"},
		{"rm " + pluginLeases + "10.* " + pluginLeases + "fd00*", "lease"},
		{"echo other >" + pluginLeases + "10.42.1.2; echo gone >" + pluginLeases + "10.42.1.200", "lease"},
		{"nft flush map inet k3snet-hostports any4", "hostport"},
		{"nft insert rule inet k3snet-hostports hostports return", "hostport"},
		{"nft add table inet k3snet-hostports '{ flags dormant; }'", "hostport"},
		{"tc qdisc del dev $veth root; tc qdisc add dev $veth root handle 1: pfifo", "shaping"},
		{"tc qdisc del dev $veth ingress", "shaping"},
		{"ip link del k3sb${veth#veth}", "shaping"},
	} {
		t.Log(c[0])
		n.Sh("veth=%s; %s", hostVeth(a), c[0])
		n.repair(node, c[1])
		n.wantPodTraffic(a, b)
		n.Lab.Must(errors.Join(a.Check(), answers(n.Lab.Outside, n.IP(lab.V4), 8080, a, netip.Addr{})))
	}
	n.Lab.Must(n.Snapshot().Without(`^nft .*(elements|comment "veth)|^qdisc ingress|^link k3sb|k3snet/announce`).Equal(healthy.Without(`^link k3sb`)))

	got := n.list()
	if text := fmt.Sprintln(len(got), got[0].Name, got[0].Addresses, got[0].HostPorts, got[0].Shaped, got[1].Shaped); text != "2 a [10.42.1.2 fd00:42:0:1::2] [8080->7000/tcp 8080->7000/udp] true false\n" {
		t.Errorf("List gave %s", text)
	}
	n.Must(func() error {
		usage, err := podnet.Usage(node)
		if err == nil && (usage[0].Used != 2 || usage[0].Free != 251) {
			err = fmt.Errorf("usage %+v", usage)
		}
		return err
	})

	node = n.playDaemon()
	n.repair(node, "bridge")
	if left := n.Kernel().Matching("dedupe"); len(left) > 0 {
		t.Errorf("left behind:\n%s", left)
	}

	node = n.playDaemon(func(node *podnet.Node) { node.Bridge = "pods0" })
	n.repair(node, "bridge", "port")
	n.wantPodTraffic(a, b)
	if n.Link("cni0") != nil {
		t.Error("the bridge's old name is still there")
	}

	// Nothing is reclaimed while another conflist is in force.
	n.crash(b)
	node.Reclaim = false
	n.repair(node)
	n.wantLeases(a, b)
	node.Reclaim = true
	n.repair(node, "lease")
	n.wantLeases(a)
}

func TestRepairFollowsTheNode(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	clean := n.Snapshot().Without("sysctl|conflist")
	n.playDaemon()
	old := n.addWith("old", loaded(8080))
	node := n.playDaemon(func(node *podnet.Node) {
		node.MTU, node.PodCIDRs = 9000, []netip.Prefix{netip.MustParsePrefix("10.42.7.0/24"), netip.MustParsePrefix("fd00:42:0:7::/64")}
	})
	n.repair(node, "bridge")
	if mtu := n.Link("cni0").Attrs().MTU; mtu != 1450 {
		t.Errorf("the bridge has MTU %d beside a port of 1450", mtu)
	}
	fresh := n.AddPod("fresh")
	for _, f := range n.Lab.Families() {
		n.Lab.Must(fresh.SeenAs(n.IP(f), fresh.IP(f)))
	}
	if fresh.IP(lab.V4).String() != "10.42.7.2" || old.MTU() != 9000 {
		t.Errorf("the new pod has %s, the old one MTU %d", fresh.IP(lab.V4), old.MTU())
	}
	wantCNIError(t, old.Check(), 100, "outside the node's pod ranges")
	n.Lab.Must(old.Del())
	n.wantLeases(fresh)
	n.repair(node)
	n.Lab.Must(n.PingSize(fresh.IP(lab.V4), 9000))

	// Pods from before and after a change of MTU exchange large datagrams.
	peer := n.AddPod("peer")
	for _, mtu := range []int{1300, 4000} {
		node = n.playDaemon(func(changed *podnet.Node) { changed.MTU, changed.PodCIDRs = mtu, node.PodCIDRs })
		n.repair(node)
		n.Lab.Must(fresh.Datagram(peer.IP(lab.V4), 20000))
		newer := n.addWith("newer", loaded(mtu))
		for _, f := range n.Lab.Families() {
			n.Lab.Must(errors.Join(fresh.Datagram(newer.IP(f), 8000), newer.Datagram(fresh.IP(f), 8000), fresh.Check()))
		}
	}

	before := n.Snapshot()
	var planned, removed []string
	n.Must(func() (err error) { planned, err = podnet.Remove("cni0", true); return err })
	n.Lab.Must(n.Snapshot().Equal(before))
	n.Must(func() (err error) { removed, err = podnet.Remove("cni0", false); return err })
	if !slices.Equal(planned, removed) {
		t.Errorf("planned %q, removed %q", planned, removed)
	}
	n.Lab.Must(n.Snapshot().Without("sysctl|conflist").Equal(clean))
}

// A pod that is being added or deleted is not damage.
func TestRepairBesideRunningPlugins(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	node := n.playDaemon()
	n.addWith("keeper", loaded(8000))
	var pods []*lab.Pod
	for i := range 24 {
		pods = append(pods, n.podWith(fmt.Sprint("p", i), loaded(8001+i)))
	}
	done := make(chan error, 1)
	go func() {
		done <- inBursts(pods, func(p *lab.Pod) (err error) {
			for range 2 {
				err = errors.Join(err, p.Add(), p.Check(), p.Del())
			}
			return err
		})
	}()
	for len(done) == 0 {
		if kinds, err := n.tryRepair(node); err != nil || len(kinds) > 0 {
			t.Errorf("Repair did %v, %v", kinds, err)
		}
	}
	n.Lab.Must(<-done)
	n.gc()
	n.wantNoPods()
}

// The pods are made by the plugins that flannel delegates to.
func TestPluginInheritsPods(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nft", "legacy", "nftables"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.Dual, nil)
			for _, name := range []string{"bridge", "host-local", "portmap", "bandwidth"} {
				n.InstallPlugin(lab.ReferencePlugin(t, name))
			}
			n.SetSysctl("net/ipv6/conf/default/accept_dad", "0")
			chain := []keys{{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1450,
				"ipam": keys{"type": "host-local", "ranges": [][]keys{{{"subnet": n.PodCIDRs[0]}}, {{"subnet": n.PodCIDRs[1]}}}}},
				{"type": "bandwidth", "capabilities": keys{"bandwidth": true}}}
			if backend == "nft" {
				chain = append(chain, keys{"type": "portmap", "capabilities": keys{"portMappings": true}})
			}
			conf, err := libcni.NetworkConfFromBytes([]byte(n.json(keys{"cniVersion": "1.0.0", "name": "cbr0", "plugins": chain})))
			n.Lab.Must(err)
			var pods []*lab.Pod
			for i, name := range []string{"deleted", "collected", "crashed", "kept"} {
				p := n.podWith(name, loaded(8080+i))
				p.Conf = conf
				n.Lab.Must(p.Add())
				p.Conf = nil
				n.WriteFile("/var/lib/cni/flannel/"+p.Runtime.ContainerID, "{}")
				n.mapLikePortmap(backend, p, 8080+i)
				pods = append(pods, p)
			}
			deleted, crashed, kept := pods[0], pods[2], pods[3]
			mac := n.Link("cni0").Attrs().HardwareAddr.String()

			// An uninstall leaves alone what k3snet never took on.
			n.Must(func() error { _, err := podnet.Remove("cni0", false); return err })
			node := n.playDaemon()
			n.Lab.Must(deleted.Check())
			n.bareDel(deleted)
			if deleted.Link("eth0") != nil {
				t.Error("DEL left the interface")
			}
			n.wantLeases(pods[1:]...)
			wantCNIError(t, n.podWith("clash", mapped(8083, "")).Add(), types.ErrTryAgainLater, "8083")

			n.repair(node, "port")
			if now := n.Link("cni0").Attrs().HardwareAddr.String(); now != mac {
				t.Errorf("the bridge's MAC went from %s to %s", mac, now)
			}
			n.Sh("rm -r %s; ip link del cni0", pluginLeases)
			n.repair(node, "bridge", "port", "lease")
			n.wantLeases(pods[1:]...)
			n.wantPodTraffic(kept, crashed)
			if got := n.list()[2]; got.Name != "kept" || !got.Shaped || len(got.HostPorts) != 2 {
				t.Errorf("List gave %+v", got)
			}

			veth := crashed.Result.Interfaces[1].Name
			crashed.Destroy()
			n.Sh("ip link del %s || true", veth)
			n.repair(node, "lease")
			n.gc(kept)
			n.wantLeases(kept)
			n.Lab.Must(kept.Check())
			_, err = n.Lab.Outside.TCP(n.IP(lab.V4), 8083)
			n.Lab.Must(errors.Join(err, kept.Del()))
			n.wantNoPods()
			if left := n.Kernel().Matching("dnat to|DNAT --to"); len(left) > 0 {
				t.Errorf("left behind:\n%s", left)
			}
		})
	}
}

// mapLikePortmap writes portmap's rules for the backends that the installed
// portmap cannot be made to use.
func (n *pluginNode) mapLikePortmap(backend string, p *lab.Pod, port int) {
	n.t.Helper()
	switch id := p.Runtime.ContainerID; backend {
	case "legacy":
		n.Sh(`chain=CNI-DN-$(printf cbr0%[1]s | sha512sum | cut -c-21); nat="iptables-legacy -w -t nat"
			if $nat -N CNI-HOSTPORT-DNAT 2>/dev/null; then $nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT; fi
			$nat -N $chain
			$nat -A $chain -p tcp --dport %[2]d -j DNAT --to-destination %[3]s:%[4]d
			$nat -A CNI-HOSTPORT-DNAT -p tcp -m comment --comment 'dnat name: "cbr0" id: "%[1]s"' -m multiport --dports %[2]d -j $chain`, id, port, p.IP(lab.V4), lab.Port)
	case "nftables":
		n.NFT(`table ip cni_hostport {
			chain hostports { tcp dport %d dnat to %s:%d comment "%s"; }
			chain prerouting { type nat hook prerouting priority -100; fib daddr type local jump hostports; }
		}`, port, p.IP(lab.V4), lab.Port, id)
	}
}

// The daemon, with a container's rights, notices the damage by itself.
func TestDaemonRepairsPods(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	n := &pluginNode{Node: l.Nodes[0], t: t}
	a, b := n.addWith("a", loaded(8080)), n.AddPod("b")
	for _, damage := range []string{"ip link del cni0", "ip addr flush dev cni0", "ip link set $veth nomaster", "nft flush ruleset", "ip link del k3sb${veth#veth}"} {
		n.Sh("veth=%s; %s", hostVeth(a), damage)
		l.Eventually("the repair of: "+damage, a.Check)
		n.wantPodTraffic(a, b)
		for _, f := range l.Families() {
			l.Must(answers(l.Outside, n.IP(f), 8080, a, l.Outside.IP(f)))
		}
	}
	n.crash(b)
	l.Eventually("the dead pod's leases go", func() error {
		if leases := n.leases(); len(leases) != 2 {
			return fmt.Errorf("leases %v", leases)
		}
		return nil
	})

	// Pods come and go while the daemon is down.
	n.KillDaemon()
	c := n.addWith("c", loaded(8081))
	l.Must(errors.Join(answers(l.Outside, n.IP(lab.V6), 8081, c, netip.Addr{}), a.Del(), c.Del()))
	n.wantNoPods()
}

func TestRepairReportsMissingBridgeNetfilter(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	node := n.playDaemon()
	n.Sh("mount -t tmpfs tmpfs /proc/sys/net/bridge")
	if kinds, err := n.tryRepair(node); !errors.Is(err, podnet.ErrNoBridgeNetfilter) || !slices.Contains(kinds, "bridge") {
		t.Fatalf("got %v, %v", kinds, err)
	}
	n.Lab.Must(n.Ping(n.AddPod("p").IP(lab.V4)))
}

func TestIPTablesRunsOnlyForHostPorts(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	n.Sh(`printf '#!/bin/sh\necho $0 >>/run/ran; echo broken >&2; exit 1' >/run/spy; chmod +x /run/spy
		for flavour in nft legacy; do mount --bind /run/spy "$(readlink -f "$(command -v iptables-$flavour)")"; done`)
	n.playDaemon()
	n.Lab.Must(n.addWith("p", loaded(8080)).Del())
	node := n.playDaemon(func(node *podnet.Node) { node.Firewall = "iptables" })
	p := n.AddPod("p")
	n.repair(node)
	n.wantPackets(node, 0, 0)
	n.Lab.Must(errors.Join(p.Check(), p.Del(), p.Del()))
	if n.Exists("/run/ran") {
		t.Fatalf("ran %s", n.ReadFile("/run/ran"))
	}

	// An iptables that does not work fails that pod, and nothing of it stays.
	failed := n.podWith("failed", loaded(8080))
	wantCNIError(t, failed.Add(), types.ErrInternal, "iptables-nft-restore", "broken")
	n.wantLeases()
	if failed.Link("eth0") != nil {
		t.Error("the veth is still there")
	}
	n.Lab.Must(failed.Del())
}
