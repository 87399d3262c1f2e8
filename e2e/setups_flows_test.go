package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// The ports of a set-up. The hosts' rules deny guardedPort, and no other.
const (
	guardedPort   = 7001
	setUpHostPort = 8080
	setUpNodePort = 30080
)

// pace is how long one try of a flow may take, and all tries of one that should pass.
type pace struct{ try, all time.Duration }

var (
	hasty   = pace{600 * time.Millisecond, 3 * time.Second}
	patient = pace{1500 * time.Millisecond, 8 * time.Second}
)

type flow struct {
	from    *lab.Host
	network string
	to      netip.Addr
	port    int
	size    int
	// anySource is for flows whose source a network may choose.
	anySource bool
	// control names a flow that shows, by passing, that only a rule stops this one.
	control string
}

// outcome is who answered a flow and whom it saw, or why nobody did.
type outcome struct {
	seen string
	err  error
}

// flows returns the traffic matrix by name.
func (w *world) flows() map[string]flow {
	all := map[string]flow{}
	n1, n2, outside := w.Nodes[0], w.Nodes[1], w.Outside
	a, b := w.client.Host, w.server.Host
	for _, f := range w.Families() {
		name := func(what string) string { return f.String() + " " + what }
		tcp := func(what string, from *lab.Host, to netip.Addr, port int) {
			fromNode := from == n1.Host || from == n2.Host
			all[name(what)] = flow{from: from, network: "tcp", to: to, port: port, anySource: fromNode}
		}
		guarded := func(what string, from *lab.Host, to netip.Addr) {
			tcp(what, from, to, lab.Port)
			twin := all[name(what)]
			twin.port, twin.control = guardedPort, name(what)
			all[name(what+", guarded port")] = twin
		}
		large := func(what string, to netip.Addr) {
			headers := map[lab.Family]int{lab.V4: 28, lab.V6: 48}[f]
			all[name(what+", full-sized UDP")] = flow{from: a, network: "udp", to: to, port: lab.Port, size: w.client.MTU() - headers}
			all[name(what+", bulk")] = flow{from: a, network: "tcp", to: to, port: lab.Port, size: 64 << 10}
		}
		guarded("pod to pod on its node", a, w.neighbour.IP(f))
		guarded("pod to far pod", a, b.IP(f))
		large("pod to far pod", b.IP(f))
		guarded("node to its pod", n1.Host, a.IP(f))
		guarded("node to far pod", n1.Host, b.IP(f))
		tcp("node to far bridge", n1.Host, n2.Gateway(f), lab.Port)
		guarded("pod to its node", a, n1.IP(f))
		guarded("pod to far node", a, n2.IP(f))
		guarded("egress", a, outside.IP(f))
		large("egress", outside.IP(f))
		tcp("egress to the partner", a, netip.MustParseAddr(partner.of(f)), lab.Port)
		guarded("outside to pod, routed", outside, a.IP(f))
		tcp("outside to far pod, routed", outside, b.IP(f), lab.Port)

		service := netip.MustParseAddr(w.shape.service.of(f))
		tcp("pod to Service", a, service, 80)
		tcp("node to Service", n1.Host, service, 80)
		tcp("pod to itself by Service", b, service, 80)
		tcp("outside to node port", outside, n1.IP(f), setUpNodePort)
		tcp("outside to host port", outside, n2.IP(f), setUpHostPort)
		tcp("far pod to host port", a, n2.IP(f), setUpHostPort)
		tcp("pod to its own host port", b, n2.IP(f), setUpHostPort)
		tcp("node to its host port", n2.Host, n2.IP(f), setUpHostPort)
		if f == lab.V4 {
			tcp("loopback to host port", n2.Host, netip.MustParseAddr("127.0.0.1"), setUpHostPort)
		}
		for _, what := range w.shape.freeSources() {
			free := all[name(what)]
			free.anySource = true
			all[name(what)] = free
		}
		for _, what := range w.shape.denied {
			denied := all[name(what)]
			denied.control = name("node to far bridge")
			all[name(what)] = denied
		}
	}
	return all
}

// freeSources names the flows that must pass, but whose source differs as docs/architecture.md says.
func (sh *shape) freeSources() (flows []string) {
	if sh.nodeIP != (pair{}) && !sh.takeover {
		// A new node's uplink is that of its InternalIP, and so it relays with that address.
		flows = append(flows, "outside to node port", "outside to far pod, routed")
	}
	if sh.exempts && sh.flannel.NFTables {
		// flannel's table passes over an exemption in iptables, and k3snet's honours it.
		flows = append(flows, "egress to the partner")
	}
	return flows
}

func (f flow) try(limit time.Duration) (reply string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	conn, err := f.from.DialContext(ctx, f.network, netip.AddrPortFrom(f.to, uint16(f.port)).String())
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(limit))
	data := make([]byte, max(f.size, 1))
	go func() { _, _ = conn.Write(data) }()
	answer := bufio.NewReaderSize(conn, len(data)+256)
	if reply, err = answer.ReadString('\n'); err != nil {
		return "", err
	}
	_, err = io.CopyN(io.Discard, answer, int64(len(data)))
	return strings.TrimSpace(reply), err
}

// send runs all flows at once. One that passed in want is tried until it passes
// alike, and any other twice, since the first try may only teach a path's MTU.
func (w *world) send(p pace, want map[string]outcome) map[string]outcome {
	var mu sync.Mutex
	var wg sync.WaitGroup
	got := map[string]outcome{}
	end := time.Now().Add(p.all)
	for name, f := range w.flows() {
		wg.Go(func() {
			var o outcome
			for tries := 1; ; tries++ {
				next := time.After(p.try / 2)
				reply, err := f.try(p.try)
				o = outcome{w.describe(f, reply), err}
				wanted := want[name].seen
				if wanted == "" && (err == nil || tries == 2) || wanted != "" && (o.seen == wanted || time.Now().After(end)) {
					break
				}
				<-next
			}
			mu.Lock()
			defer mu.Unlock()
			got[name] = o
		})
	}
	wg.Wait()
	return got
}

// describe names pods, since their addresses depend on the order of their start.
func (w *world) describe(f flow, reply string) string {
	server, source, _ := strings.Cut(reply, " ")
	from, err := netip.ParseAddrPort(source)
	switch addr := from.Addr().Unmap(); {
	case err != nil:
		return ""
	case f.anySource:
		return server + " answers"
	case addr == f.from.IP(lab.FamilyOf(addr)):
		return server + " sees the sender"
	default:
		return fmt.Sprintf("%s sees %s", server, addr)
	}
}

// verdict is how k3snet did beside flannel on one set-up.
type verdict struct {
	// passed and denied count the flows that flannel carried, and that a rule stopped.
	passed, denied int
	// excuse says why there was nothing to compare, and refusal is that of the takeover check.
	excuse, refusal string
	losses          []string
}

func (v verdict) String() string {
	if v.refusal != "" {
		return "k3snet says beforehand: " + v.refusal
	}
	if v.excuse != "" {
		return v.excuse
	}
	return fmt.Sprintf("flannel passes %d flows and denies %d; k3snet differs in %d", v.passed, v.denied, len(v.losses))
}

func (v *verdict) weigh(flows map[string]flow, flannel, k3snet map[string]outcome) {
	for _, name := range slices.Sorted(maps.Keys(flows)) {
		theirs, ours := flannel[name], k3snet[name]
		lose := func(format string, args ...any) { v.losses = append(v.losses, name+": "+fmt.Sprintf(format, args...)) }
		switch {
		case theirs.seen != "":
			v.passed++
			if ours.err != nil {
				lose("%v", ours.err)
			} else if ours.seen != theirs.seen {
				lose("%s, but under flannel %s", ours.seen, theirs.seen)
			}
		case flannel[flows[name].control].seen != "":
			v.denied++
			if ours.err == nil {
				lose("passes, but is denied under flannel")
			}
		}
	}
}

// consultDoctor adds to the losses if doctor blames what has just carried traffic.
func (v *verdict) consultDoctor(w *world, got map[string]outcome) {
	passes := func(flows ...string) bool {
		for _, f := range w.Families() {
			if slices.ContainsFunc(flows, func(what string) bool { return got[f.String()+" "+what].err != nil }) {
				return false
			}
		}
		return true
	}
	if len(v.losses) > 0 || !passes("pod to far pod", "node to far bridge") {
		return
	}
	checks := []string{"conditions", "backend-agreement", "skipped-peers", "route-lookups", "peers-up", "tunnel-port", "pod-routes"}
	if passes("egress") {
		checks = append(checks, "pod-egress")
	}
	if passes("egress", "pod to far pod, full-sized UDP") {
		checks = append(checks, "forward-accept", "foreign-firewall", "path-mtu")
	}
	d := diagnose(w.Nodes[0], lab.Cmd{})
	for _, check := range checks {
		if said := d.says(check); said != "" {
			v.losses = append(v.losses, "doctor: "+said)
		}
	}
}
