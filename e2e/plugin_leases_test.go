package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/podnet"
)

// fivePods is a range with room for five pods.
var fivePods = keys{"podCIDRs": []string{"10.42.1.0/29"}, "capabilities": keys{"portMappings": true, "bandwidth": true}}

func (n *pluginNode) addPods(count int) (pods []*lab.Pod) {
	n.t.Helper()
	for i := range count {
		pods = append(pods, n.AddPod(fmt.Sprint("p", i)))
	}
	return pods
}

func TestPluginReclaimsOnlyTheDead(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, fivePods)
	pods := append(n.addPods(4), n.addWith("loaded", loaded(8080)))
	wantCNIError(t, n.NewPod("sixth").Add(), types.ErrTryAgainLater, "no free address in 10.42.1.0/29")
	wantCNIError(t, n.status(), 50, "no free address")
	n.wantLeases(pods...)

	n.crash(pods[4])
	n.Lab.Must(n.status())
	pods[4] = n.AddPod("heir")
	n.wantLeases(pods...)
	if left := n.Kernel().Matching("k3sb|hostports"); len(left) > 0 {
		t.Fatalf("the heir inherited:\n%s", left)
	}

	n.Reboot()
	n.Sh("ip link add veth0 type veth peer name veth1") // no pod's, and no reason for doubt
	n.wantLeases(n.addPods(5)...)

	// Under the daemon, a full range must not make the node NotReady.
	n.playDaemon(func(node *podnet.Node) { node.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("10.42.1.0/29")} })
	n.Lab.Must(n.status())
	wantCNIError(t, n.NewPod("sixth").Add(), types.ErrTryAgainLater, "no free address")
}

func TestPluginNeverGivesAnAddressTwice(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"all state wiped": "rm -r /var/lib/cni/networks /run/k3snet",
		"leases deleted":  "rm " + pluginLeases + "10.*",
		"files emptied":   "truncate -s0 " + pluginLeases + "* /run/k3snet/pods/*; : >" + pluginLeases + "10.42.1.6",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.IPv4, fivePods)
			pods := n.addPods(3)
			n.Sh("%s", damage)
			pods = append(pods, n.addPods(2)...)
			wantCNIError(t, n.NewPod("sixth").Add(), types.ErrTryAgainLater, "no free address")
			n.wantLeases(pods...)
			n.Lab.Must(inBursts(pods, (*lab.Pod).Del))
			n.wantNoPods()
		})
	}
}

func TestPluginDelNeedsNoState(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		firewall string
		damage   func(*pluginNode)
	}{
		"emptied":           {"nftables", (*pluginNode).truncateState},
		"emptied, iptables": {"iptables", (*pluginNode).truncateState},
		"wiped":             {"nftables", func(n *pluginNode) { n.Sh("rm -r /var/lib/cni /run/k3snet") }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.Dual, keys{"firewall": c.firewall, "hostPortLoopback": true})
			a, b := n.addWith("a", loaded(8080)), n.addWith("b", loaded(8081))
			c.damage(n)
			n.bareDel(a)
			n.bareDel(a)
			n.Lab.Must(answers(n.Lab.Outside, n.IP(lab.V6), 8081, b, netip.Addr{}))
			n.bareDel(b)
			n.wantNoPods()
			if n.Sysctl("net/ipv4/conf/cni0/route_localnet") != "0" {
				t.Error("route_localnet outlived its guard")
			}
		})
	}
}

func TestPluginOnAFullDisk(t *testing.T) {
	t.Parallel()
	for _, dir := range []string{"/var/lib/cni/networks", "/run/k3snet"} {
		n := newPluginNode(t, lab.Dual, nil)
		n.Sh("mkdir -p %[1]s; mount -t tmpfs -o size=64k tmpfs %[1]s", dir)
		a := n.addWith("a", loaded(8080))
		n.Sh("cat /dev/zero >%s/filler || true", dir)
		before := n.Kernel()
		wantCNIError(t, n.podWith("b", loaded(8081)).Add(), types.ErrIOFailure, "no space left")
		n.Lab.Must(n.Kernel().Equal(before))
		n.Lab.Must(a.Del())
		if left := n.Sh("find /var/lib/cni/networks /run/k3snet -name '10.*' -o -name 'fd00*' -o -name '*veth*'"); left != "" {
			t.Fatalf("left behind:\n%s", left)
		}
		n.Lab.Must(n.Ping(n.AddPod("c").IP(lab.V4)))
	}
}

func TestPluginKilledAnywhere(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	keeper := n.addWith("keeper", loaded(8000))
	conf := n.conf(keys{"runtimeConfig": loaded(8080)})
	p := n.NewPod("p")
	start := time.Now()
	n.Lab.Must(n.call("ADD", conf, p))
	span := time.Since(start)
	n.bareDel(p)

	random := rand.New(rand.NewPCG(1, 2))
	interrupt := func(verb string) {
		process := n.Start(pluginCmd(verb, conf, p))
		time.Sleep(time.Duration(random.Int64N(int64(span))))
		process.Kill()
	}
	for range 30 {
		interrupt("ADD")
		interrupt("DEL")
		n.bareDel(p)
		n.wantLeases(keeper)
	}
	n.Lab.Must(errors.Join(keeper.Check(), keeper.Del()))
	// A killed writer's temporary file is removed a minute later.
	n.Sh("rm -f /run/k3snet/*/.veth*")
	n.wantNoPods()
}

func TestPluginGC(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	valid, forgotten, dead := n.addWith("valid", loaded(8080)), n.addWith("forgotten", loaded(8081)), n.addWith("dead", loaded(8082))
	other := n.NewPod("other")
	otherConf := n.conf(keys{"name": "other", "bridge": "cni1", "podCIDRs": []string{"10.50.0.0/24"}})
	n.Lab.Must(n.call("ADD", otherConf, other))
	n.crash(dead)

	// With no list, only the kernel can say what is garbage.
	n.Lab.Must(n.call("GC", n.conf(nil), nil))
	n.wantLeases(valid, forgotten)
	n.gc(valid)
	n.wantLeases(valid)
	n.Lab.Must(valid.Check())
	n.gc()
	n.Lab.Must(errors.Join(n.call("CHECK", otherConf, other), n.call("DEL", otherConf, other)))
	n.wantNoPods()
}

// host-local must be able to carry on from our leases, and we from its.
func TestPluginSharesLeasesWithHostLocal(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.IPv4, nil)
	hostLocal := func(verb string, p *lab.Pod) string {
		cmd := pluginCmd(verb, `{"cniVersion": "1.0.0", "name": "cbr0", "ipam": {"subnet": "10.42.1.0/24"}}`, p, "CNI_PATH=/opt/cni/bin")
		cmd.Args = []string{lab.ReferencePlugin(t, "host-local")}
		result, err := n.Exec(cmd)
		n.Lab.Must(err)
		return result.Stdout
	}
	a, theirs := n.AddPod("a"), n.NewPod("theirs")
	if out := hostLocal("ADD", theirs); !strings.Contains(out, "10.42.1.3/24") {
		t.Fatalf("host-local did not follow our cursor: %s", out)
	}
	b := n.AddPod("b")
	if b.IP(lab.V4).String() != "10.42.1.4" {
		t.Fatalf("got %s after host-local's 10.42.1.3", b.IP(lab.V4))
	}
	n.bareDel(theirs)
	hostLocal("DEL", a)
	n.wantLeases(b)
	n.Lab.Must(os.WriteFile(n.Path(pluginLeases+"10.42.1.9"), []byte(theirs.Runtime.ContainerID+"\n"), 0o600)) // the old format
	n.bareDel(theirs)
	n.wantLeases(b)
}
