package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/podnet"
)

const pluginLeases = "/var/lib/cni/networks/cbr0/"

// keys are those of a conflist entry.
type keys = map[string]any

// pluginNode is a node on which the plugin runs with no daemon.
type pluginNode struct {
	*lab.Node
	t     *testing.T
	entry keys
}

// newPluginNode gives a node a conflist with its podCIDRs and the extra keys.
// A nil value deletes a key.
func newPluginNode(t *testing.T, stack lab.Stack, extra keys) *pluginNode {
	t.Helper()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: stack, NoDaemon: true})
	n := &pluginNode{Node: l.Nodes[0], t: t}
	n.entry = keys{"type": "k3snet", "podCIDRs": n.PodCIDRs,
		"capabilities": keys{"portMappings": true, "bandwidth": true, "ips": true, "mac": true, "ipRanges": true}}
	n.configure(extra)
	return n
}

func (n *pluginNode) configure(extra keys) {
	n.t.Helper()
	maps.Copy(n.entry, extra)
	maps.DeleteFunc(n.entry, func(_ string, v any) bool { return v == nil })
	n.WriteConflist(n.json(n.entry))
}

func (n *pluginNode) json(v any) string {
	n.t.Helper()
	data, err := json.Marshal(v)
	n.Lab.Must(err)
	return string(data)
}

// conf returns what a runtime would put on the plugin's standard input.
func (n *pluginNode) conf(extra keys) string {
	conf := keys{"cniVersion": "1.1.0", "name": "cbr0"}
	maps.Copy(conf, n.entry)
	maps.Copy(conf, extra)
	return n.json(conf)
}

// pluginCmd runs the plugin with no runtime, and so with no cache.
func pluginCmd(verb, conf string, p *lab.Pod, env ...string) lab.Cmd {
	all := []string{"CNI_COMMAND=" + verb}
	if p != nil {
		all = append(all, "CNI_CONTAINERID="+p.Runtime.ContainerID, "CNI_IFNAME="+p.Runtime.IfName, "CNI_NETNS="+p.Runtime.NetNS)
	}
	return lab.Cmd{Args: []string{"/opt/cni/bin/k3snet"}, Env: append(all, env...), Stdin: conf}
}

func (n *pluginNode) call(verb, conf string, p *lab.Pod, env ...string) error {
	result, err := n.Exec(pluginCmd(verb, conf, p, env...))
	if coded := (&types.Error{}); err != nil && json.Unmarshal([]byte(result.Stdout), coded) == nil {
		return coded
	}
	return err
}

// bareDel is a DEL with nothing but the container ID and the interface name.
func (n *pluginNode) bareDel(p *lab.Pod) {
	n.t.Helper()
	n.Lab.Must(n.call("DEL", `{"cniVersion": "1.0.0", "name": "cbr0", "type": "k3snet"}`, p, "CNI_NETNS="))
}

func (n *pluginNode) status() error {
	return n.CNI(nil, func(ctx context.Context, cni *libcni.CNIConfig, conf *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(ctx, conf)
	})
}

// gc runs GC with these pods as the valid ones.
func (n *pluginNode) gc(valid ...*lab.Pod) {
	n.t.Helper()
	list := []types.GCAttachment{}
	for _, p := range valid {
		list = append(list, types.GCAttachment{ContainerID: p.Runtime.ContainerID, IfName: p.Runtime.IfName})
	}
	n.Lab.Must(n.call("GC", n.conf(keys{"cni.dev/valid-attachments": list}), nil))
}

// podWith returns a pod that is not yet added, with capability arguments.
func (n *pluginNode) podWith(name string, args keys) *lab.Pod {
	p := n.NewPod(name)
	maps.Copy(p.Runtime.CapabilityArgs, args)
	return p
}

func (n *pluginNode) addWith(name string, args keys) *lab.Pod {
	n.t.Helper()
	p := n.podWith(name, args)
	n.Lab.Must(p.Add())
	return p
}

// mapped maps a TCP and a UDP host port to lab.Port, in containerd's spelling.
func mapped(port int, hostIP string) keys {
	var list []keys
	for _, protocol := range []string{"tcp", "udp"} {
		list = append(list, keys{"HostPort": port, "ContainerPort": lab.Port, "Protocol": protocol, "HostIP": hostIP})
	}
	return keys{"portMappings": list}
}

// loaded has all that a pod can ask for.
func loaded(port int) keys {
	args := mapped(port, "")
	args["bandwidth"] = keys{"IngressRate": 1e9, "IngressBurst": 4294967295, "EgressRate": 1e9, "EgressBurst": 4294967295}
	return args
}

func hostVeth(p *lab.Pod) string { return p.Result.Interfaces[len(p.Result.Interfaces)-2].Name }

// crash destroys a pod with no DEL, and waits until its veth has gone.
func (n *pluginNode) crash(p *lab.Pod) {
	n.t.Helper()
	p.Destroy()
	n.Lab.Eventually("the veth goes", func() error {
		if n.Link(hostVeth(p)) != nil {
			return errors.New("it is there")
		}
		return nil
	})
}

func (n *pluginNode) leases() (names []string) {
	files, _ := os.ReadDir(n.Path(pluginLeases))
	for _, f := range files {
		if _, err := netip.ParseAddr(f.Name()); err == nil {
			names = append(names, f.Name())
		}
	}
	return names
}

func (n *pluginNode) wantLeases(pods ...*lab.Pod) {
	n.t.Helper()
	var want []string
	for _, p := range pods {
		for _, a := range p.Addrs {
			want = append(want, a.Addr().String())
			if got, want := n.ReadFile(pluginLeases+a.Addr().String()), p.Runtime.ContainerID+"\r\n"+p.Runtime.IfName; got != want {
				n.t.Fatalf("the lease for %s holds %q, want %q", a, got, want)
			}
		}
	}
	if slices.Sort(want); !slices.Equal(n.leases(), want) {
		n.t.Fatalf("leases %v, want %v", n.leases(), want)
	}
}

// wantNoPods fails if the node has anything of a pod.
func (n *pluginNode) wantNoPods() {
	n.t.Helper()
	n.wantLeases()
	if left := n.Snapshot().Matching(`veth[0-9a-f]{8}|k3sb|bwp|k3snet-hostports|K3SNET-HP|CNI-DN|/run/k3snet/(pods|hostports)|/var/lib/cni/flannel/`); len(left) > 0 {
		n.t.Fatalf("left behind:\n%s", left)
	}
}

// truncateState empties the files that plugin and daemon keep, as a power cut can.
func (n *pluginNode) truncateState() {
	n.t.Helper()
	for _, pattern := range []string{pluginLeases + "*", "/run/k3snet/*.json", "/run/k3snet/*/*"} {
		paths, _ := filepath.Glob(n.Path(pattern))
		for _, path := range paths {
			n.Lab.Must(os.Truncate(path, 0))
		}
	}
}

// playDaemon makes the test the daemon: the conflist loses its podCIDRs, and
// node.json says what the result does.
func (n *pluginNode) playDaemon(edits ...func(*podnet.Node)) podnet.Node {
	n.t.Helper()
	node := podnet.Node{Ready: true, Bridge: "cni0", MTU: 1450, HairpinMode: "hairpin-veth", PodCIDRs: n.PodCIDRs, Firewall: "nftables", Reclaim: true,
		HostPortCIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}}
	for _, a := range n.Addrs {
		node.PrimaryAddresses = append(node.PrimaryAddresses, a.Addr())
	}
	for _, edit := range edits {
		edit(&node)
	}
	n.Forward()
	n.configure(keys{"podCIDRs": nil})
	n.Must(func() error { _, err := podnet.WriteNode(node); return err })
	return node
}

func (n *pluginNode) tryRepair(node podnet.Node) (kinds []string, err error) {
	err = n.Do(func() (err error) { kinds, err = podnet.Repair(node); return err })
	return kinds, err
}

// repair wants at least these kinds repaired, and then nothing left to do.
func (n *pluginNode) repair(node podnet.Node, want ...string) {
	n.t.Helper()
	kinds, err := n.tryRepair(node)
	n.Lab.Must(err)
	if len(want) == 0 && len(kinds) > 0 || slices.ContainsFunc(want, func(k string) bool { return !slices.Contains(kinds, k) }) {
		n.t.Fatalf("repaired %v, want %v", kinds, want)
	}
	if kinds, err = n.tryRepair(node); err != nil || len(kinds) > 0 {
		n.t.Fatalf("a second Repair did %v, %v", kinds, err)
	}
}

// wantCNIError wants a plugin's error with that code and those words.
func wantCNIError(t *testing.T, err error, code uint, words ...string) {
	t.Helper()
	var coded *types.Error
	if !errors.As(err, &coded) || coded.Code != code {
		t.Fatalf("got %v (%#v), want an error with code %d", err, coded, code)
	}
	for _, word := range words {
		if !strings.Contains(coded.Msg, word) {
			t.Fatalf("the error %q lacks %q", coded.Msg, word)
		}
	}
}

// answers returns nil if pod answers at the address, by TCP and UDP, and sees
// source, unless that is zero.
func answers(from *lab.Host, to netip.Addr, port int, pod *lab.Pod, source netip.Addr) error {
	for _, try := range []func(netip.Addr, int) (lab.Reply, error){from.TCP, from.UDP} {
		reply, err := try(to, port)
		if err != nil {
			return err
		}
		if reply.Server != pod.Name || source.IsValid() && reply.Source != source {
			return fmt.Errorf("from %s to %s port %d: got %+v, want %s to see %s", from.Name, to, port, reply, pod.Name, source)
		}
	}
	return nil
}

// inBursts runs f on every pod, 16 at a time.
func inBursts(pods []*lab.Pod, f func(*lab.Pod) error) error {
	var group errgroup.Group
	group.SetLimit(16)
	for _, p := range pods {
		group.Go(func() error { return f(p) })
	}
	return group.Wait()
}
