package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/podnet"
)

func TestPluginStandsAlone(t *testing.T) {
	t.Parallel()
	for _, stack := range []lab.Stack{lab.IPv4, lab.IPv6, lab.Dual} {
		t.Run(stack.String(), func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, stack, keys{"mtu": 1400})
			l := n.Lab
			a := n.AddPod("a")
			if tentative := a.Sh("ip -6 addr show tentative") + n.Sh("ip -6 addr show tentative dev cni0"); tentative != "" {
				t.Errorf("addresses wait for duplicate detection:\n%s", tentative)
			}
			b := n.AddPod("b")
			for _, f := range l.Families() {
				if a.IP(f) != n.Gateway(f).Next() || b.IP(f) != a.IP(f).Next() {
					t.Errorf("addresses %s and %s behind %s", a.IP(f), b.IP(f), n.Gateway(f))
				}
				l.Must(b.SeenAs(a.IP(f), b.IP(f)))
				l.Must(a.SeenAs(n.IP(f), a.IP(f)))
				l.Must(n.PingSize(b.IP(f), 1400))
			}
			l.Must(a.Ping(netip.MustParseAddr("127.0.0.1")))
			if a.MTU() != 1400 || n.Link("cni0").Attrs().MTU != 1400 {
				t.Errorf("MTU %d in the pod, %d on the bridge", a.MTU(), n.Link("cni0").Attrs().MTU)
			}
			l.Must(errors.Join(a.Check(), n.status()))
			n.wantLeases(a, b)

			// The interface is gone when DEL returns, so the same ID can come again.
			for range 3 {
				l.Must(a.Del())
				if a.Link("eth0") != nil || n.Link(hostVeth(a)) != nil {
					t.Fatal("the veth outlived DEL")
				}
				l.Must(a.Add())
				l.Must(b.Ping(a.Addrs[0].Addr()))
			}
			l.Must(errors.Join(a.Del(), a.Del(), b.Del()))
			n.wantNoPods()
		})
	}
}

func TestPluginBurst(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	var pods []*lab.Pod
	for i := range 110 {
		pods = append(pods, n.NewPod(fmt.Sprint("p", i)))
	}
	// Links come and go meanwhile, which interrupts dumps.
	churn := n.Start(lab.Cmd{Args: []string{"sh", "-c", "while :; do ip link add c0 type veth peer name c1; ip link del c0; done"}})
	n.Lab.Must(inBursts(pods, func(p *lab.Pod) error {
		if err := p.Add(); err != nil {
			return err
		}
		return errors.Join(p.Ping(n.IP(lab.V4)), p.Ping(n.IP(lab.V6)))
	}))
	churn.Kill()
	n.wantLeases(pods...)
	n.Lab.Must(inBursts(pods, func(p *lab.Pod) error {
		return errors.Join(answers(pods[0].Host, p.IP(lab.V4), lab.Port, p, netip.Addr{}), answers(n.Host, p.IP(lab.V6), lab.Port, p, netip.Addr{}))
	}))
	n.Lab.Must(inBursts(pods, (*lab.Pod).Del))
	n.wantNoPods()
}

func TestPluginHairpin(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"hairpin-veth", "promiscuous-bridge", "none"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.Dual, keys{"hairpinMode": mode})
			// The bridge's own switch must be enough.
			n.SetSysctl("net/bridge/bridge-nf-call-iptables", "0")
			n.SetSysctl("net/bridge/bridge-nf-call-ip6tables", "0")
			a, b := n.AddPod("a"), n.AddPod("b")
			service := map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("10.43.0.11"), lab.V6: netip.MustParseAddr("fd00:43::11")}
			for f, ip := range map[lab.Family]string{lab.V4: "ip", lab.V6: "ip6"} {
				n.NFT(`table %[1]s service {
					chain pre { type nat hook prerouting priority -100; %[1]s daddr %[2]s dnat to %[3]s; }
					chain post { type nat hook postrouting priority 100; %[1]s saddr %[3]s %[1]s daddr %[3]s masquerade; }
				}`, ip, service[f], a.IP(f))
			}
			for f, address := range service {
				n.Lab.Must(answers(b.Host, address, lab.Port, a, b.IP(f)))
				if mode == "none" {
					n.Lab.Must(a.Unreachable(address))
					continue
				}
				n.Lab.Must(answers(a.Host, address, lab.Port, a, n.Gateway(f)))
				for _, from := range []*lab.Pod{a, b} {
					pinger := from.StartPinger(address)
					n.Lab.Eventually("ten pings", func() error {
						if stats := pinger.Stats(); stats.Sent < 10 {
							return fmt.Errorf("%+v", stats)
						}
						return nil
					})
					pinger.WantNoLoss()
				}
			}
		})
	}
}

func TestPluginVersionsAndChains(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	n.InstallPlugin(lab.ReferencePlugin(t, "tuning"))
	list := func(version string, plugins ...keys) *libcni.NetworkConfigList {
		conf, err := libcni.NetworkConfFromBytes([]byte(n.json(keys{"cniVersion": version, "name": "cbr0", "plugins": plugins})))
		n.Lab.Must(err)
		return conf
	}
	for _, version := range []string{"", "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		p := n.NewPod("p")
		p.Conf = list(version, n.entry)
		n.Lab.Must(p.Add())
		n.Lab.Must(errors.Join(n.Ping(p.IP(lab.V4)), n.Ping(p.IP(lab.V6))))
		if version >= "0.4.0" {
			n.Lab.Must(p.Check())
		}
		p.Conf = nil // DEL with the newest, as after an upgrade
		n.Lab.Must(p.Del())
	}

	first := n.NewPod("first")
	first.Conf = list("1.0.0", n.entry, keys{"type": "tuning", "mtu": 1300})
	n.Lab.Must(errors.Join(first.Add(), first.Check()))

	// A second interface, later in a chain, leaves the default routes alone.
	previous := keys{"cniVersion": "1.1.0", "interfaces": []keys{{"name": "eth0", "sandbox": first.Runtime.NetNS}},
		"ips": []keys{{"address": "192.0.2.5/24", "interface": 0}}, "dns": keys{"domain": "example.test"}}
	result, err := n.Exec(pluginCmd("ADD", n.conf(keys{"prevResult": previous}), first, "CNI_IFNAME=net1"))
	n.Lab.Must(err)
	for _, want := range []string{`{"interface":0,"address":"192.0.2.5/24"},{"interface":3,`, `"example.test"`} {
		if !strings.Contains(result.Stdout, want) || strings.Contains(result.Stdout, "routes") {
			t.Errorf("the result lacks %s, or has routes: %s", want, result.Stdout)
		}
	}
	n.Lab.Must(n.call("DEL", n.conf(nil), first, "CNI_IFNAME=net1"))
	n.Lab.Must(errors.Join(first.Check(), first.Del()))
	n.wantNoPods()
}

func TestPluginRequests(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	a := n.addWith("a", keys{"ips": []string{"10.42.1.77/24", "fd00:42:0:1::77"}, "mac": "02:00:00:00:00:77"})
	if got := fmt.Sprint(a.Addrs, a.Link("eth0").Attrs().HardwareAddr); got != "[10.42.1.77/24 fd00:42:0:1::77/64] 02:00:00:00:00:77" {
		t.Errorf("got %s", got)
	}
	b := n.AddPod("b")
	n.Lab.Must(errors.Join(b.Ping(a.IP(lab.V4)), b.Ping(a.IP(lab.V6))))

	before := n.Snapshot().Without("last_reserved_ip")
	occupied := n.NewPod("occupied")
	occupied.Sh("ip link add eth0 type bridge")
	for _, c := range []struct {
		err   error
		code  uint
		words string
	}{
		{n.podWith("taken", keys{"ips": []string{"fd00:42:0:1::77"}}).Add(), types.ErrTryAgainLater, "is leased to"},
		{n.podWith("gateway", keys{"ips": []string{"10.42.1.1"}}).Add(), types.ErrInvalidNetworkConfig, "10.42.1.1"},
		{n.podWith("outside", keys{"ips": []string{"10.42.2.5"}}).Add(), types.ErrInvalidNetworkConfig, "10.42.2.5"},
		{n.podWith("slow", keys{"bandwidth": keys{"egressRate": 7}}).Add(), types.ErrInvalidNetworkConfig, "7 bit/s"},
		{n.call("ADD", n.conf(nil), a), types.ErrInternal, "already exists"},
		{occupied.Add(), types.ErrInternal, "already exists in the pod"},
		{n.call("ADD", n.conf(nil), occupied, "CNI_NETNS=/run/netns/none"), types.ErrInvalidEnvironmentVariables, "CNI_NETNS"},
		{n.call("ADD", n.conf(nil), occupied, "CNI_NETNS=/etc/passwd"), types.ErrInvalidEnvironmentVariables, "not a network namespace"},
		{n.call("ADD", n.conf(nil), occupied, "CNI_NETNS=/proc/self/ns/net"), types.ErrInvalidEnvironmentVariables, "node's own"},
		{n.call("ADD", n.conf(keys{"bridge": "eth0"}), occupied), types.ErrInternal, "not a bridge"},
	} {
		wantCNIError(t, c.err, c.code, c.words)
	}
	n.Lab.Must(occupied.Del())
	if occupied.Link("eth0") == nil {
		t.Error("DEL removed an interface that is not ours")
	}
	n.Lab.Must(n.Snapshot().Without("last_reserved_ip").Equal(before))

	// The next holder of an address has another MAC, and is reached at once.
	n.Lab.Must(a.Del())
	heir := n.addWith("heir", keys{"ips": []string{"10.42.1.77", "fd00:42:0:1::77"}})
	for _, from := range []*lab.Host{b.Host, n.Host} {
		n.Lab.Must(errors.Join(from.Ping(heir.IP(lab.V4)), from.Ping(heir.IP(lab.V6))))
	}

	n.configure(keys{"podCIDRs": nil, "bridge": "cni1"})
	ranged := n.addWith("ranged", keys{"ipRanges": [][]keys{{{"subnet": "10.50.0.0/24", "rangeStart": "10.50.0.100", "gateway": "10.50.0.254"}}}})
	n.Lab.Must(ranged.SeenAs(n.IP(lab.V4), netip.MustParseAddr("10.50.0.100")))
	n.Lab.Must(n.status())

	// A bridge that serves the host is never renumbered.
	n.Sh("ip link add br0 up type bridge; ip link add nic master br0 type veth peer name wire; ip addr add 192.0.2.1/24 dev br0")
	wantCNIError(t, n.call("ADD", n.conf(keys{"bridge": "br0", "podCIDRs": []string{"10.60.0.0/24"}}), n.NewPod("p")), types.ErrInternal, "192.0.2.1/24")
}

func TestPluginCheckNamesFaults(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	for _, c := range []struct{ pod, node, want string }{
		{pod: "ip link set eth0 down", want: "eth0 is down"},
		{pod: "ip -6 addr flush dev eth0", want: "lacks the address fd00"},
		{pod: "ip route del default", want: "route to 0.0.0.0/0"},
		{pod: "ip link set eth0 mtu 1300", want: "MTU 1300"},
		{pod: "ip link set eth0 address 02:00:00:00:00:01", want: "MAC 02:00:00:00:00:01"},
		{node: "ip link del $veth", want: "no veth"},
		{node: "ip link set $veth nomaster", want: "not a port"},
		{node: "bridge link set dev $veth hairpin off", want: "hairpin is off"},
		{node: "ip -4 addr flush dev cni0", want: "gateway address 10.42.1.1"},
		{node: "rm " + pluginLeases + "10.*", want: "lease for 10.42.1."},
		{node: "nft flush map inet k3snet-hostports any6", want: "[::]:8080->7000/tcp"},
		{node: "nft flush chain inet k3snet-hostports prerouting", want: "8080->7000/udp"},
		{node: "tc qdisc del dev $veth root", want: "ingress bandwidth"},
		{node: "tc qdisc del dev $veth ingress", want: "egress bandwidth"},
	} {
		p := n.addWith("p", loaded(8080))
		n.Lab.Must(p.Check())
		p.Sh("%s", c.pod)
		n.Sh("veth=%s; %s", hostVeth(p), c.node)
		wantCNIError(t, p.Check(), 100, c.want)
		p.Remove()
	}
	n.wantNoPods()
}

func TestPluginWaitsForTheDaemon(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, keys{"podCIDRs": nil, "daemonWaitSeconds": 0})
	p := n.NewPod("p")
	wantCNIError(t, p.Add(), types.ErrTryAgainLater, "has not run")
	wantCNIError(t, n.call("STATUS", n.conf(keys{"capabilities": keys{}}), nil), 50, "has not run")
	n.playDaemon(func(node *podnet.Node) { node.Ready, node.Reason = false, "waiting for a podCIDR" })
	wantCNIError(t, p.Add(), types.ErrTryAgainLater, "waiting for a podCIDR")
	wantCNIError(t, n.call("STATUS", n.conf(keys{"capabilities": keys{}}), nil), 50, "waiting for a podCIDR")
	n.Lab.Must(p.Del())

	n.configure(keys{"daemonWaitSeconds": nil})
	done := make(chan error, 1)
	go func() { done <- p.Add() }()
	select {
	case err := <-done:
		t.Fatalf("ADD did not wait: %v", err)
	case <-time.After(200 * time.Millisecond):
	}
	n.playDaemon()
	n.Lab.Must(<-done)
	n.Lab.Must(p.PingSize(n.IP(lab.V4), 1450))
	wantCNIError(t, n.call("ADD", n.conf(keys{"bridge": "other"}), n.NewPod("q")), types.ErrInvalidNetworkConfig, "bridge is other", "cni0")

	n.Lab.Must(os.Remove(n.Path("/run/k3snet/node.json")))
	n.Lab.Must(errors.Join(p.Check(), p.Del()))
	n.wantNoPods()
}

func TestPluginAsLoopback(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	n.Sh("cp /opt/cni/bin/k3snet /opt/cni/bin/loopback")
	p := n.NewPod("p")
	p.Sh("ip link set lo down")
	p.Runtime.IfName = "lo"
	for _, version := range []string{"0.1.0", "0.2.0", "0.3.1", "1.0.0"} {
		var err error
		p.Conf, err = libcni.NetworkConfFromBytes([]byte(`{"cniVersion": "` + version + `", "name": "cni-loopback", "plugins": [{"type": "loopback"}]}`))
		n.Lab.Must(err)
		n.Lab.Must(p.Add())
		if !slices.Contains(p.Addrs, netip.MustParsePrefix("127.0.0.1/8")) || p.Link("lo").Attrs().Flags&net.FlagUp == 0 {
			t.Fatalf("lo has %v and flags %v", p.Addrs, p.Link("lo").Attrs().Flags)
		}
		n.Lab.Must(p.Del())
	}
	wantCNIError(t, p.Check(), 100, "lo is down")
	n.Lab.Must(errors.Join(p.Add(), p.Check()))
	n.Lab.Must(n.call("DEL", `{"cniVersion": "0.3.1", "name": "cni-loopback", "type": "loopback"}`, p, "CNI_NETNS=/run/netns/none"))
	if n.Link("cni0") != nil {
		t.Error("loopback made a bridge")
	}
}

func TestPluginBigTCP(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	node := n.playDaemon(func(node *podnet.Node) { node.BigTCP = true })
	a, b := n.AddPod("a"), n.AddPod("b")
	if a.Link("eth0").Attrs().GSOIPv4MaxSize == 0 {
		lab.KernelLacks(t, "BIG TCP for IPv4")
	}
	wantSize := func(h *lab.Host, name string, size uint32) {
		t.Helper()
		if l := h.Link(name).Attrs(); l.GSOMaxSize != size || l.GSOIPv4MaxSize != size || l.GROMaxSize != size || l.GROIPv4MaxSize != size {
			t.Errorf("%s: GSO %d and %d, GRO %d and %d; want %d", name, l.GSOMaxSize, l.GSOIPv4MaxSize, l.GROMaxSize, l.GROIPv4MaxSize, size)
		}
	}
	wantSize(a.Host, "eth0", 196608)
	wantSize(n.Host, hostVeth(a), 196608)
	wantSize(n.Host, "cni0", 196608)
	n.Lab.Must(errors.Join(a.Bulk(b.IP(lab.V4), 8<<20), a.Bulk(b.IP(lab.V6), 8<<20)))
	n.repair(node)
	node.BigTCP = false
	n.repair(node, "bridge", "port")
	wantSize(n.Host, hostVeth(a), 65536)
	wantSize(n.Host, "cni0", 65536)
	n.Lab.Must(errors.Join(a.Bulk(b.IP(lab.V4), 8<<20), a.Bulk(b.IP(lab.V6), 8<<20)))
}

// The limit is the kernel's clock, not the machine's speed, so only the least
// time is checked closely.
func TestPluginBandwidth(t *testing.T) {
	t.Parallel()
	for direction, burst := range map[string]uint64{"Ingress": 2147483647, "Egress": 4294967295} {
		t.Run(direction, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.IPv4, nil)
			p := n.addWith("p", keys{"bandwidth": keys{direction + "Rate": 10_000_000, direction + "Burst": burst}})
			const size, ideal = 2_500_000, 2 * time.Second
			n.Lab.Eventually("a transfer within 15% of the rate", func() error {
				start := time.Now()
				n.Lab.Must(n.Bulk(p.IP(lab.V4), size))
				took := time.Since(start)
				t.Logf("%.2f Mbit/s", size*8/took.Seconds()/1e6)
				if took < ideal*100/115 {
					t.Fatalf("%d bytes took only %v", size, took)
				} else if took > ideal*100/85 {
					return fmt.Errorf("%d bytes took %v", size, took)
				}
				return nil
			})
			n.Lab.Must(p.Del())
			n.wantNoPods()
		})
	}
}
