package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func envNumber(t *testing.T, name string, otherwise int) int {
	text := os.Getenv(name)
	if text == "" {
		return otherwise
	}
	n, err := strconv.Atoi(text)
	if err != nil || n <= 0 {
		t.Fatalf("%s is %q; give a positive number", name, text)
	}
	return n
}

// chaos is one node that suffers faults, beside a model of what it should end as.
type chaos struct {
	*lab.Lab
	rand       *rand.Rand
	node, peer *lab.Node
	pods       []*lab.Pod
	// made counts the sandboxes, and started those whose ADD succeeded.
	made, started int
	// phantoms has the address of each Node with no machine; "" if it has junk.
	phantoms map[int]string
	// clean is the node's state with no phantom and no pod; foreign is not ours.
	clean, foreign lab.Snapshot
	full           bool
	// policy is nil unless the nodes enforce one.
	policy *chaosPolicy
}

const (
	stateDirs    = "/run/k3snet /var/lib/cni/networks /etc/cni/net.d"
	foreignState = `172\.31\.|other|^iptables .*(DROP|:FORWARD)`
)

// TestChaos takes K3SNET_CHAOS_STEPS and K3SNET_CHAOS_SEED. The daemon is
// killed only in the first half, so that the second shows whether it grows.
func TestChaos(t *testing.T) {
	t.Parallel()
	steps, seed := envNumber(t, "K3SNET_CHAOS_STEPS", 200), envNumber(t, "K3SNET_CHAOS_SEED", 1)
	for i, name := range []string{"default", "fast-path", "policy"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newChaos(t, uint64(seed+i), name != "default", name == "policy")
			every := max(steps/10, 100)
			var first footprint
			for step := 1; step <= steps; step++ {
				c.step(step <= steps/2)
				if step%every == every/2 && step <= max(steps/2, every) {
					c.API.StopServer()
					c.damage()
					c.API.StartServer()
				}
				if step%every != 0 && step != steps {
					continue
				}
				c.settle()
				now := c.footprint()
				t.Logf("step %d: %d pods, %d Nodes, %d kB, %d descriptors", step, len(c.pods), len(c.phantoms), now.kB, now.descriptors)
				if step > steps/2 && first == (footprint{}) {
					first = now
				}
			}
			c.finish()
			if t.Logf("%d of %d ADDs succeeded", c.started, c.made); c.started == 0 {
				t.Error("no pod ever started")
			}
			if last := c.footprint(); last.descriptors > first.descriptors+8 {
				t.Errorf("the daemon went from %d descriptors to %d", first.descriptors, last.descriptors)
			}
		})
	}
}

func newChaos(t *testing.T, seed uint64, fast, policy bool) *chaos {
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true})
	c := &chaos{Lab: l, rand: rand.New(rand.NewPCG(seed, 0)), node: l.Nodes[0], peer: l.Nodes[1], phantoms: map[int]string{}}
	c.node.Sh(`for d in %s; do mkdir -p $d; mount -t tmpfs -o size=1m state $d; done
		ip link add other type vxlan id 9 dstport 4789; ip link set other up; ip addr add 172.31.0.1/24 dev other
		ip route add 172.31.9.0/24 via 172.31.0.2; ip neigh add 172.31.0.2 lladdr 02:00:00:00:00:09 dev other nud permanent
		nft 'add table inet other; add chain inet other forward { type filter hook forward priority 5; }; add rule inet other forward ip daddr 172.31.8.8 drop'
		iptables-legacy -P FORWARD DROP; iptables-legacy -A FORWARD -d 172.31.7.7 -j DROP`, stateDirs)
	c.foreign = c.foreignState()
	if fast {
		c.node.EnableFastPath()
		c.peer.EnableFastPath()
	}
	if policy {
		c.policy = newChaosPolicy(l)
	}
	l.StartDaemons()
	c.node.WaitReach(c.peer.Pod().IP(lab.V4), c.peer.Pod().IP(lab.V6))
	if fast {
		c.node.WaitLog("passed its self-check") // by then the devices have their qdiscs
	}
	c.clean = c.node.Kernel()
	if policy {
		c.policy.enforce(c.peer)
	}
	return c
}

func (c *chaos) foreignState() lab.Snapshot {
	state := c.node.Kernel().Matching(foreignState).Without(`^sysctl|^route multicast|k3snet`)
	for i, line := range state {
		// Our chain shifts the lines of iptables' listing.
		state[i] = regexp.MustCompile(`^iptables filter \d+`).ReplaceAllString(line, "iptables")
	}
	return state
}

func (c *chaos) step(kills bool) {
	switch roll := c.rand.IntN(100); {
	case roll < 30:
		c.changeNode()
	case roll < 55:
		c.damage()
	case roll < 75:
		c.addPod()
	case roll < 85:
		c.removePod()
	case roll < 92:
		files := strings.Fields(c.node.Sh("find %s -type f ! -name filler ! -name '*lock' 2>/dev/null | sort", stateDirs))
		if len(files) > 0 {
			_, _ = c.node.Try("truncate", "-c", "-s", strconv.Itoa(c.rand.IntN(2)*7), files[c.rand.IntN(len(files))])
		}
	case roll < 97:
		c.fillDisk(!c.full && c.rand.IntN(3) == 0)
	case kills:
		c.node.KillDaemon()
		c.node.LaunchDaemon()
	}
}

func (c *chaos) changeNode() {
	i := 100 + c.rand.IntN(40)
	name, addr := fmt.Sprint("phantom", i), fmt.Sprint("192.168.77.", i+40*c.rand.IntN(3))
	switch _, exists := c.phantoms[i]; {
	case !exists:
		c.API.CreateNode(phantom(name, fmt.Sprintf("10.42.%d.0/24", i), addr))
		c.phantoms[i] = addr
	case c.rand.IntN(2) == 0:
		c.API.DeleteNode(name)
		delete(c.phantoms, i)
	default:
		if c.phantoms[i] = addr; c.rand.IntN(3) == 0 {
			addr, c.phantoms[i] = "junk", ""
		}
		c.API.PatchNode(name, fmt.Sprintf(`{"metadata": {"annotations": {"%spublic-ip": %q}}}`, flannelPrefix, addr))
	}
}

func (c *chaos) damage() {
	all := slices.Concat(tunnelDamage, nodeDamage, tableDamage, []damage{
		{"host ports deleted", "nft delete table inet k3snet-hostports"},
		{"accept flushed", "iptables-legacy -F K3SNET-FORWARD"},
	})
	if c.policy != nil {
		all = slices.Concat(all, policyDamage, policyDamage)
	}
	// What it is after may be gone already.
	_, _ = c.node.Try("sh", "-c", all[c.rand.IntN(len(all))].script)
}

func (c *chaos) fillDisk(full bool) {
	if c.full = full; full {
		c.node.Sh("for d in %s; do head -c 2m /dev/zero >$d/filler 2>/dev/null || true; done", stateDirs)
	} else {
		c.node.Sh("for d in %s; do rm -f $d/filler; done", stateDirs)
	}
}

// conf stands in for the runtime's cached conflist, which damage cannot reach.
func (c *chaos) conf() *libcni.NetworkConfigList {
	conf, err := libcni.NetworkConfFromBytes([]byte(`{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
		{"type": "k3snet", "daemonWaitSeconds": 0, "capabilities": {"portMappings": true, "bandwidth": true}}]}`))
	c.Must(err)
	return conf
}

// within calls the plugin and kills it at the limit.
func (c *chaos) within(limit time.Duration, p *lab.Pod, add bool) error {
	return c.node.CNI(p.Conf, func(ctx context.Context, cni *libcni.CNIConfig, conf *libcni.NetworkConfigList) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		if !add {
			return cni.DelNetworkList(ctx, conf, &p.Runtime)
		}
		_, err := cni.AddNetworkList(ctx, conf, &p.Runtime)
		return err
	})
}

// limit is short enough to kill the plugin somewhere in its work, one time in
// three.
func (c *chaos) limit() time.Duration {
	if c.rand.IntN(3) == 0 {
		return time.Duration(1000+c.rand.IntN(8000)) * time.Microsecond
	}
	return lab.Patience
}

func (c *chaos) addPod() {
	if len(c.pods) >= 12 {
		return
	}
	c.made++
	p := c.newPod(fmt.Sprint("pod", c.made))
	p.Conf, p.Runtime.CapabilityArgs = c.conf(), map[string]any{}
	if c.rand.IntN(3) == 0 {
		p.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": 20000 + c.made%20000, "containerPort": lab.Port, "protocol": "tcp"}}
	}
	if c.rand.IntN(5) == 0 {
		p.Runtime.CapabilityArgs["bandwidth"] = map[string]any{"egressRate": 1e8}
	}
	if c.within(c.limit(), p, true) == nil {
		c.pods, c.started = append(c.pods, p), c.started+1
		c.report(p)
		return
	}
	_ = p.Del() // as a runtime does; if that fails too, the sandbox just goes
	c.destroy(p)
}

func (c *chaos) removePod() {
	if len(c.pods) < 4 {
		return
	}
	i := c.rand.IntN(len(c.pods))
	if c.rand.IntN(4) > 0 {
		_ = c.within(c.limit(), c.pods[i], false)
	}
	c.destroy(c.pods[i])
	c.pods = slices.Delete(c.pods, i, i+1)
}

// settle stops the faults, and wants the node to end as the model says.
func (c *chaos) settle() {
	c.fillDisk(false)
	if !c.node.Daemon.Running() {
		c.node.LaunchDaemon() // it could not start on a full disk
	}
	var held, routes []string
	for _, p := range c.pods {
		held = append(held, strings.Fields(p.Sh(`ip -o addr show dev eth0 scope global | awk '{ sub("/.*", "", $4); print $4 }'`))...)
	}
	slices.Sort(held)
	if len(slices.Compact(slices.Clone(held))) != 2*len(c.pods) {
		c.T.Fatalf("%d pods hold the addresses %v", len(c.pods), held)
	}
	for i, addr := range c.phantoms {
		if addr != "" {
			routes = append(routes, fmt.Sprintf("10.42.%d.0/24>%s", i, addr))
		}
	}
	routes = append(routes, fmt.Sprintf("%s>%s", c.peer.PodCIDR(lab.V4), c.peer.IP(lab.V4)))
	slices.Sort(routes)

	c.Eventually("the node is in the planned state", func() error {
		leases := strings.Fields(c.node.Sh("ls /var/lib/cni/networks/cbr0 2>/dev/null | grep -E '^(10|fd00)' || true"))
		slices.Sort(leases)
		// Each route is followed through its neighbour to the peer's address.
		routed, err := c.node.Try("sh", "-c", `{ ip neigh show dev k3snet.1; bridge fdb show dev k3snet.1; ip route show proto 107; } |
			awk '$2 == "lladdr" { mac[$1] = $3 } $2 == "dst" { dst[$1] = $3 } $2 != "lladdr" && $2 != "dst" && /\// { print $1 ">" dst[mac[$3]] }'`)
		return errors.Join(err, c.node.Ready(), lab.Snapshot(leases).Equal(held), lab.Snapshot(strings.Fields(routed)).Equal(routes))
	})
	for _, p := range c.pods {
		p.WaitReach(c.peer.Pod().IP(lab.V4), c.peer.Pod().IP(lab.V6), c.Outside.IP(lab.V4))
	}
	if c.policy != nil {
		c.policy.check(c.Lab)
	}
	c.Must(c.foreignState().Equal(c.foreign))
}

// finish takes all away, and wants the node as it began.
func (c *chaos) finish() {
	for _, p := range c.pods {
		c.Must(p.Del())
		c.destroy(p)
	}
	if c.policy != nil {
		c.API.Request("DELETE", lab.Policies(shop), nil, nil)
	}
	for i := range maps.Keys(c.phantoms) {
		c.API.DeleteNode(fmt.Sprint("phantom", i))
	}
	c.pods, c.phantoms = nil, nil
	c.settle()
	c.Eventually("the node is as it began", func() error {
		return c.node.Kernel().Without(`route_localnet|^sysctl .*accept_ra`).Equal(c.clean.Without(`route_localnet|^sysctl .*accept_ra`))
	})
	c.CheckTraffic()
}

type footprint struct {
	kB, descriptors int
}

func (c *chaos) footprint() (f footprint) {
	_, err := fmt.Sscan(c.node.Sh("awk '/RssAnon/ { print $2 }' /proc/%[1]d/status; ls /proc/%[1]d/fd | wc -l", c.node.Daemon.Pid), &f.kB, &f.descriptors)
	c.Must(err)
	return f
}
