package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// Made-up peers have their pods here, and an address in 172.16.0.0/12 that the
// lab's router does not know.
var peerRanges = netip.MustParsePrefix("10.128.0.0/9")

const (
	// atRest is how long a daemon is given to finish its start.
	atRest    = 2 * time.Second
	joinCount = 15
)

// madeUpPeer leaves a gap after each range, so that no two can be merged.
func madeUpPeer(i int) (name string, addr netip.Addr, pods netip.Prefix) {
	at := i * 128
	return fmt.Sprintf("peer-%05d", i), netip.AddrFrom4([4]byte{172, byte(16 + i>>15), byte(i >> 7), byte(i<<1 | 1)}),
		netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(128 + at>>16), byte(at >> 8), byte(at)}), 26)
}

// madeUpNode is a Node as a kubelet and flannel fill it in, with 30 images.
func madeUpNode(i int) *corev1.Node {
	name, addr, pods := madeUpPeer(i)
	o := &corev1.Node{Spec: corev1.NodeSpec{PodCIDR: pods.String(), PodCIDRs: []string{pods.String()}}}
	o.Name = name
	o.Labels = map[string]string{"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
	o.Annotations = map[string]string{}
	for key, value := range map[string]string{
		"backend-type": "vxlan", "kube-subnet-manager": "true", "public-ip": addr.String(),
		"backend-data": fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:bb:00:00:%02x:%02x"}`, i>>8, i&0xff),
	} {
		o.Annotations["flannel.alpha.coreos.com/"+key] = value
	}
	o.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: addr.String()}, {Type: corev1.NodeHostName, Address: name}}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeReady} {
		c := corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, Reason: "KubeletHasNo" + string(kind),
			Message: "kubelet is posting its status", LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now()}
		if kind == corev1.NodeReady {
			c.Status = corev1.ConditionTrue
		}
		o.Status.Conditions = append(o.Status.Conditions, c)
	}
	for j := range 30 {
		image := fmt.Sprintf("registry.example.com/team-%d/service-%d", j%7, (i+j)%200)
		o.Status.Images = append(o.Status.Images, corev1.ContainerImage{
			Names: []string{fmt.Sprintf("%s@sha256:%x", image, sha256.Sum256([]byte(image))), image + ":v1.2.3"}, SizeBytes: int64(j+1) << 22,
		})
	}
	return o
}

// waitRoutes returns when the node had routes to count made-up peers. Until
// then it reads only the kernel's tally, which takes little from the daemon.
func (b *bench) waitRoutes(n *lab.Node, daemon *lab.Process, count int) (at time.Time) {
	start := time.Now()
	n.Must(func() error {
		for daemon.Running() && time.Since(start) < 2*lab.Patience {
			stat, err := os.ReadFile("/proc/thread-self/net/fib_triestat")
			if err != nil {
				return err
			}
			at = time.Now()
			if _, table, _ := strings.Cut(string(stat), "Main:"); int(field(table, "Prefixes:")) >= count {
				have := 0
				err := netlink.RouteListFilteredIter(netlink.FAMILY_V4, &netlink.Route{}, 0, func(r netlink.Route) bool {
					if a, ok := netip.AddrFromSlice(r.Dst.IP.To4()); ok && peerRanges.Contains(a) {
						have++
					}
					return true
				})
				if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
					return err
				} else if have >= count {
					return nil
				}
			}
			time.Sleep(max(time.Millisecond, time.Since(start)/50))
		}
		return fmt.Errorf("it has no routes to %d peers", count)
	})
	return at
}

// coldStart reboots a contender's node, and times its daemon up to the last route.
func (b *bench) coldStart(c contender, peers int) (*lab.Process, time.Duration) {
	l := c.Lab
	c.Reboot()
	var cmd lab.Cmd
	switch c.column {
	case ours:
		start := time.Now()
		p := c.LaunchDaemon()
		return p, b.waitRoutes(c.Node, p, peers).Sub(start)
	case theirs:
		c.PrepareForFlannel(b.flannel)
		c.WriteFile("/etc/kube-flannel/net-conf.json", `{"Network": "10.0.0.0/8", "Backend": {"Type": "vxlan"}}`)
		cmd.Args = []string{b.flannel.Binary(b, "flanneld"), "--ip-masq", "--kube-subnet-mgr", "--kubeconfig-file=" + l.API.DaemonKubeconfig()}
		cmd.Env = []string{"NODE_NAME=" + c.Name}
		start := time.Now()
		p := c.Start(cmd)
		return p, b.waitRoutes(c.Node, p, peers).Sub(start)
	}
	var list corev1.NodeList
	l.API.Request("GET", "/api/v1/nodes?limit=1", nil, &list)
	cmd.Args = []string{b.floor("watcher"), l.API.URL(), l.API.CertFile, list.ResourceVersion}
	start := time.Now()
	p := c.Start(cmd)
	for p.Log() == "" {
		time.Sleep(time.Millisecond)
	}
	took := time.Since(start)
	if !strings.HasPrefix(p.Log(), "listed") {
		b.Fatalf("the watcher: %s", p.Log())
	}
	return p, took
}

func benchNodes(b *bench) {
	l := lab.New(b, lab.Options{Nodes: 2, API: true, NoDaemon: true})
	l.API.Kubeconfig("admin") // so that nobody waits for the server to be emptied
	contenders := []contender{{l.Nodes[0], ours}, {l.AddNode(lab.NodeOptions{Unlisted: true}), limit}}
	if b.flannel.Real() {
		// flanneld needs an annotation to be there, as one always is from a kubelet.
		l.API.PatchNode(l.Nodes[1].Name, `{"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}}`)
		contenders = append(contenders, contender{l.Nodes[1], theirs})
	}
	made := 0
	for _, s := range []struct {
		peers      int
		speed, rss float64
	}{{b.size(100, 5), 10, 0.6}, {b.size(5000, 50), 5, 0.2}} {
		var g errgroup.Group
		g.SetLimit(8)
		for ; made < s.peers; made++ {
			b.progress("creating Node %d", made+1)
			node := madeUpNode(made)
			g.Go(func() error { return l.API.TryRequest("POST", "/api/v1/nodes", node, nil) })
		}
		l.Must(g.Wait())

		name := fmt.Sprintf("Start to all routes, %d Nodes", s.peers)
		speed := b.row(name, "ms", faster, s.speed).charted(name)
		name = fmt.Sprintf("RSS, %d Nodes", s.peers)
		rss := b.row(name, "MiB", share, s.rss).charted(name)
		anonymous := b.row("Of that, not mapped from the program's file", "MiB", share, 0)
		for round := range b.size(5, 1) {
			for _, c := range shuffled(contenders) {
				b.progress("start with %d Nodes, round %d", s.peers, round+1)
				p, took := b.coldStart(c, s.peers)
				speed.add(c.column, ms(took))
				time.Sleep(atRest)
				rss.add(c.column, b.rss(p))
				anonymous.add(c.column, field(b.procFile(p, "status"), "RssAnon:")/1024)
				p.Kill()
			}
		}
	}

	running := map[contender]*lab.Process{}
	for _, c := range contenders {
		running[c], _ = b.coldStart(c, made)
	}
	time.Sleep(time.Second)
	b.statusUpdates(l, running, made)
	b.joins(l, running, made, "")
	// flannel is told the pod network, and so has no set of ranges to add to.
	own := contenders[0]
	own.Args = []string{"--cluster-cidr=10.0.0.0/8"}
	made += b.size(joinCount, 2)
	running[own], _ = b.coldStart(own, made)
	time.Sleep(atRest)
	b.joins(l, running, made, ", with --cluster-cidr")
	b.note("The limit lists and watches the Nodes and throws them away. RSS is read %v after the last route.", atRest)
	b.note("A join's CPU is that above what the daemon takes in as long a time with none.")
}

func (b *bench) statusUpdates(l *lab.Lab, running map[contender]*lab.Process, peers int) {
	r := b.row("CPU per Node status update", "ms", share, 0.5).charted("CPU per Node status update")
	updates := b.size(250, 10)
	pace := time.NewTicker(20 * time.Millisecond)
	defer pace.Stop()
	for round := range b.size(3, 1) {
		before := map[contender]time.Duration{}
		for c, p := range running {
			before[c] = b.cpu(p)
		}
		for i := range updates {
			b.progress("status updates, round %d", round+1)
			name, _, _ := madeUpPeer(i % peers)
			conditions := madeUpNode(i % peers).Status.Conditions
			conditions[0].LastHeartbeatTime = metav1.NewTime(time.Now().Add(time.Duration(round*updates+i) * time.Minute))
			l.API.PatchNode(name+"/status", map[string]any{"status": map[string]any{"conditions": conditions}})
			<-pace.C
		}
		for c, p := range running {
			r.add(c.column, ms(b.cpu(p)-before[c])/float64(updates))
		}
	}
}

// joins creates Nodes one by one, and listens to what each daemon writes.
func (b *bench) joins(l *lab.Lab, running map[contender]*lab.Process, peers int, with string) {
	speed := b.row(fmt.Sprintf("A join at %d Nodes%s, from POST to route", peers, with), "ms", faster, 1)
	cpu := b.row("CPU for it", "ms", bound, 2)
	writes := b.row("Routes, neighbours and FDB entries written for it", "", bound, 3)
	for i := range b.size(joinCount, 2) {
		b.progress("join %d", i+1)
		var g errgroup.Group
		var start time.Time
		posted := make(chan struct{})
		for c, p := range running {
			if c.column == limit {
				continue
			}
			var events *nl.NetlinkSocket
			c.Must(func() (err error) {
				events, err = nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_NEIGH)
				return err
			})
			before := b.cpu(p)
			g.Go(func() error {
				defer events.Close()
				<-posted
				routed, count, err := countWrites(events)
				speed.add(c.column, ms(routed.Sub(start)))
				after := b.cpu(p)
				time.Sleep(time.Since(start))
				cpu.add(c.column, ms((after-before)-(b.cpu(p)-after)))
				writes.add(c.column, float64(count))
				return err
			})
		}
		start = time.Now()
		close(posted)
		l.API.CreateNode(madeUpNode(peers + i))
		l.Must(g.Wait())
	}
}

// countWrites listens until a route has come and all is quiet again.
func countWrites(events *nl.NetlinkSocket) (routed time.Time, count int, err error) {
	for wait := lab.Patience; ; {
		timeout := unix.NsecToTimeval(wait.Nanoseconds())
		if err := events.SetReceiveTimeout(&timeout); err != nil {
			return routed, count, err
		}
		messages, _, err := events.Receive()
		if errors.Is(err, unix.EAGAIN) && !routed.IsZero() {
			return routed, count, nil
		} else if err != nil {
			return routed, count, fmt.Errorf("waiting for a new Node's route: %w", err)
		}
		for _, m := range messages {
			if m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE {
				routed, wait = time.Now(), 200*time.Millisecond
				count++
			} else if n, err := netlink.NeighDeserialize(m.Data); err == nil && n.State&netlink.NUD_PERMANENT != 0 {
				count++
			}
		}
	}
}
