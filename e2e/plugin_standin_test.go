package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// standIn is an entry with ipMasq on the bridge br0, with further keys.
func standIn(extra string) string {
	return `{"type": "k3snet", "bridge": "br0", "isDefaultGateway": true, "ipMasq": true, ` + extra + `
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/29"}], [{"subnet": "fd00:88::/64"}]]}}`
}

func (n *pluginNode) addOn(name, entry string) *lab.Pod {
	n.t.Helper()
	p := n.podOn(name, "1.1.0", entry)
	n.Lab.Must(p.Add())
	return p
}

func (n *pluginNode) wantMasqueraded(pods ...*lab.Pod) {
	n.t.Helper()
	for _, p := range pods {
		for _, a := range p.Addrs {
			f := lab.FamilyOf(a.Addr())
			p.WaitReach(n.Lab.Outside.IP(f))
			n.Lab.Must(p.SeenAs(n.Lab.Outside.IP(f), n.IP(f)))
		}
	}
}

// onNet returns an entry as a runtime passes it on for the network "net".
func onNet(entry, extra string) string {
	return `{"cniVersion": "1.1.0", "name": "net", ` + extra + entry[1:]
}

func TestStandInsMasqueradeGoesWithItsPod(t *testing.T) {
	t.Parallel()
	for place, c := range map[string]struct{ keys, before, rules string }{
		"nftables":        {"", "", "nft table inet k3snet-ipmasq"},
		"iptables-nft":    {`"firewall": "iptables",`, "", "nft table ip nat chain K3SNET-IPMASQ"},
		"iptables-legacy": {`"firewall": "iptables",`, "iptables-legacy -t nat -S", "iptables nat .*K3SNET-IPMASQ"},
	} {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			n, entry := bridgeNode(t, lab.Options{Stack: lab.Dual, NoDaemon: true}), standIn(c.keys)
			n.Sh("%s", c.before)
			var pods []*lab.Pod
			for i := range 5 {
				pods = append(pods, n.podOn(fmt.Sprint("p", i), "1.1.0", entry))
			}
			n.Lab.Must(inBursts(pods, (*lab.Pod).Add))
			n.wantMasqueraded(pods...)

			n.bareDel(pods[0])
			n.Sh("rm /run/k3snet/pods/%s.json", hostVeth(pods[1]))
			n.Lab.Must(n.call("DEL", onNet(`{"type": "k3snet"}`, ""), pods[1]))
			n.crash(pods[2])
			n.Lab.Must(n.call("GC", onNet(entry, ""), nil))
			state := n.Snapshot()
			for i, p := range pods {
				if has := len(state.Matching(c.rules).Matching(p.IP(lab.V4).String())) > 0; has != (i > 2) {
					t.Fatalf("%s has rules: %t\n%s", p.Name, has, state.Matching("(?i)ipmasq"))
				}
			}
			n.wantMasqueraded(pods[3:]...)
			n.Lab.Must(errors.Join(pods[3].Check(), pods[3].Del(), pods[4].Del()))
			n.wantNoStandIns()

			// A full range takes back what dead pods left.
			for i := range pods {
				pods[i] = n.addOn(fmt.Sprint("again", i), entry)
			}
			n.crash(pods[0])
			pods[0] = n.addOn("heir", entry)
			n.Lab.Must(inBursts(pods, (*lab.Pod).Del))
			n.wantNoStandIns()

			p := n.addOn("flushed", entry)
			n.Sh("nft flush ruleset; iptables-legacy -t nat -F")
			wantCNIError(t, p.Check(), 100, "ipMasq")
			n.Lab.Must(p.Del())
			n.wantNoStandIns()
		})
	}
}

func TestStandInCarriesOnFromTheBridgePlugin(t *testing.T) {
	t.Parallel()
	n := bridgeNode(t, lab.Options{NoDaemon: true})
	const entry = `{"type": "k3snet", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.7.0.0/24", "dataDir": "/run/leases"}}`
	old := n.podOn("old", "1.0.0", strings.Replace(entry, "k3snet", "bridge", 1))
	n.Lab.Must(old.Add())
	p := n.podOn("new", "1.0.0", entry)
	old.Conf = p.Conf
	n.Lab.Must(p.Add())
	n.Lab.Must(errors.Join(p.SeenAs(old.IP(lab.V4), p.IP(lab.V4)), old.Check(), old.Del()))
	if p.IP(lab.V4).String() != "10.7.0.3" || n.Exists("/run/leases/net/10.7.0.2") || old.Link("eth0") != nil {
		t.Errorf("the new pod has %v, and the node is\n%s", p.Addrs, n.Snapshot().Matching("veth|leases"))
	}
}

func TestStandInKeepsAnAddressUnlessForced(t *testing.T) {
	t.Parallel()
	n := bridgeNode(t, lab.Options{NoDaemon: true})
	n.Sh("ip link add br0 up type bridge stp_state 1; ip addr add 10.9.0.1/24 dev br0")
	wantCNIError(t, n.podOn("p", "1.1.0", standIn("")).Add(), types.ErrInvalidNetworkConfig, "10.9.0.1/24", "forceAddress")
	n.wantNoStandIns()
	n.addOn("forced", standIn(`"forceAddress": true,`))
	if got := n.Sh("ip -d addr show br0"); strings.Contains(got, "10.9.0.1") || !strings.Contains(got, "stp_state 1") {
		t.Errorf("the bridge is now %s", got)
	}
}

func TestStandInPassesEveryVerbToItsIPAM(t *testing.T) {
	t.Parallel()
	n := bridgeNode(t, lab.Options{NoDaemon: true})
	n.WriteFile("/opt/cni/bin/logger", `#!/bin/sh
		echo "$CNI_COMMAND $CNI_IFNAME ${CNI_ARGS##*=} $(grep -o 'pool-[a-z]*')" >>/run/ipam.log
		if [ -e /run/fail ]; then echo '{"code": 11, "msg": "the pool is away"}'; exit 1; fi
		if [ $CNI_COMMAND = ADD ]; then echo '{"ips": [{"address": "10.7.0.5/24"}], "routes": [{"dst": "10.8.0.0/16", "priority": 7}]}'; fi`)
	n.Lab.Must(os.Chmod(n.Path("/opt/cni/bin/logger"), 0o755))
	const entry, path = `{"type": "k3snet", "isGateway": true, "ipam": {"type": "logger", "pool": "pool-x"}}`, "CNI_PATH=/opt/cni/bin"

	a := n.addOn("a", entry)
	if got := a.Sh("ip route show 10.8.0.0/16"); !strings.Contains(got, "via 10.7.0.1 dev eth0 metric 7") {
		t.Errorf("the route is %q", got)
	}
	n.Lab.Must(errors.Join(a.Ping(a.Addrs[0].Masked().Addr().Next()), a.Check(), n.call("STATUS", onNet(entry, ""), nil, path)))
	n.bareDel(a)
	n.addOn("b", entry)
	n.Lab.Must(n.call("GC", onNet(entry, `"cni.dev/valid-attachments": [],`), nil, path))
	n.wantNoStandIns()
	const want = "ADD eth0 a pool-x\nCHECK eth0 a pool-x\nSTATUS   pool-x\nDEL eth0 a pool-x\n" +
		"ADD eth0 b pool-x\nDEL eth0 b pool-x\nGC   pool-x\n"
	if got := n.ReadFile("/run/ipam.log"); got != want {
		t.Errorf("the IPAM was called as\n%swant\n%s", got, want)
	}

	n.WriteFile("/run/fail", "")
	wantCNIError(t, n.podOn("c", "1.1.0", entry).Add(), types.ErrTryAgainLater, "the pool is away")
	wantCNIError(t, n.call("STATUS", onNet(entry, ""), nil, path), 50, "the pool is away")
	missing := n.podOn("d", "1.1.0", strings.Replace(entry, "logger", "absent", 1))
	wantCNIError(t, missing.Add(), types.ErrInternal, "absent is not in CNI_PATH")
	n.Lab.Must(missing.Del())
	n.wantNoStandIns()
}

func TestStandInWithDHCP(t *testing.T) {
	t.Parallel()
	n := bridgeNode(t, lab.Options{NoDaemon: true})
	n.Sh("ip link add br0 address 02:00:00:00:00:01 up type bridge; ip addr add 10.7.0.1/24 dev br0; touch /run/udhcpd.leases")
	n.WriteFile("/run/udhcpd.conf", "interface br0\nstart 10.7.0.50\nend 10.7.0.50\nlease_file /run/udhcpd.leases\n"+
		"option subnet 255.255.255.0\noption router 10.7.0.1\n")
	server := n.Start(lab.Cmd{Args: []string{lab.Need(t, "busybox"), "udhcpd", "-f", "-a", "1", "/run/udhcpd.conf"}})
	n.Start(lab.Cmd{Args: []string{"/opt/cni/bin/dhcp", "daemon"}})
	n.Lab.Eventually("both servers start", func() error {
		if !n.Exists("/run/cni/dhcp.sock") || !strings.Contains(server.Log(), "started") {
			return errors.New("not yet: " + server.Log())
		}
		return nil
	})
	p := n.podOn("p", "1.0.0", `{"type": "k3snet", "bridge": "br0", "ipam": {"type": "dhcp"}}`)
	n.Lab.Must(p.Add())
	if got := p.Sh("ip route show default"); fmt.Sprint(p.Addrs) != "[10.7.0.50/24]" || !strings.Contains(got, "via 10.7.0.1") {
		t.Errorf("the pod has %v and %q", p.Addrs, got)
	}
	n.Lab.Must(errors.Join(p.SeenAs(n.IP(lab.V4), p.IP(lab.V4)), p.Check(), p.Del()))
	n.wantNoStandIns()
}

func TestStandInBesideTheDaemon(t *testing.T) {
	t.Parallel()
	n := bridgeNode(t, lab.Options{Stack: lab.Dual, NoDaemon: true})
	n.Sh("ip link add hosts up type bridge")
	early := n.addOn("early", strings.Replace(standIn(""), "br0", "cni0", 1))
	n.LaunchDaemon()
	n.WaitLog("ports of another network")
	n.wantMasqueraded(early)
	n.Lab.Must(early.Del())
	n.WaitReady()

	onDaemons := n.podOn("refused", "1.1.0", strings.Replace(standIn(`"forceAddress": true,`), "br0", "cni0", 1))
	wantCNIError(t, onDaemons.Add(), types.ErrInvalidNetworkConfig, `"bridge" of its own`)
	a, dead := n.addOn("a", standIn("")), n.addOn("dead", standIn(`"ipMasqBackend": "iptables",`))
	n.addOn("guest", `{"type": "k3snet", "bridge": "hosts", "isGateway": false}`)
	n.crash(dead)
	theirs := func() lab.Snapshot { return n.Snapshot().Matching(`\bbr0|hosts|10\.88\.|fd00:88:`) }
	before := theirs()
	n.RestartDaemon()
	n.Lab.Must(errors.Join(n.Pod().Check(), theirs().Equal(before), a.Check()))
	n.wantMasqueraded(a)

	// With the node's own range, it may use the daemon's bridge, on the daemon's terms.
	own := n.podOn("own", "1.1.0", `{"type": "k3snet", "isDefaultGateway": true,
		"ipam": {"type": "host-local", "subnet": "10.42.1.0/24", "rangeStart": "10.42.1.100"}}`)
	n.Lab.Must(own.Add())
	n.Lab.Must(errors.Join(own.Check(), own.PingSize(n.Pod().IP(lab.V4), n.Pod().MTU())))
	if own.MTU() != n.Pod().MTU() {
		t.Errorf("its MTU is %d, and the daemon's %d", own.MTU(), n.Pod().MTU())
	}

	n.StopDaemon()
	_, err := n.Command("uninstall", "--force", n.Lab.SourceFlag())
	n.Lab.Must(err)
	n.wantNoStandIns()
	if n.Link("br0") != nil || n.Link("hosts") == nil {
		t.Errorf("uninstall must remove br0 and leave the host's bridge:\n%s", n.Kernel().Matching("^link"))
	}
}
