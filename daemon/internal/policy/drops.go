package policy

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nflog"
	"k3snet.io/k3snet/internal/layout"
)

// keptDrops is how many kinds of drop are remembered. The rules limit how many are logged.
const keptDrops = 200

// drops are the recent ones, the latest last.
type drops struct {
	mu   sync.Mutex
	list []drop
}

// A drop keeps what was known at the time. It is explained only if someone asks.
type drop struct {
	nflog.Packet
	first, last    time.Time
	count          uint64
	sender         string
	client, server *spec.Pod
	podCIDRs       []netip.Prefix
	policies       []*spec.Policy
	world          *verdict.World
}

func (e *Enforcer) listenToDrops(ctx context.Context) {
	listener, err := nflog.Listen(layout.PolicyLogGroup)
	if err != nil {
		slog.Warn("policy's drops are counted but not kept", "error", err)
		return
	}
	go func() { _ = listener.Run(ctx, e.noteDrop) }()
}

func (e *Enforcer) noteDrop(p nflog.Packet) {
	d := drop{Packet: p, first: time.Now(), last: time.Now(), count: 1}
	e.mu.Lock()
	in := e.compiler.Input()
	d.client, d.server, d.podCIDRs, d.policies, d.world = e.podAt(p.Source), e.podAt(p.Destination), in.PodCIDRs, in.Policies, in.World
	if i := slices.IndexFunc(e.ports, func(port port) bool { return port.Index == p.Link && p.Link != 0 }); i >= 0 {
		d.sender = e.ports[i].name()
	}
	e.mu.Unlock()

	e.drops.mu.Lock()
	defer e.drops.mu.Unlock()
	list := e.drops.list
	if i := slices.IndexFunc(list, func(old drop) bool { return old.Packet == p }); i >= 0 {
		d.first, d.count = list[i].first, list[i].count+1
		list = slices.Delete(list, i, i+1)
	} else if len(list) == keptDrops {
		list = slices.Delete(list, 0, 1)
	}
	e.drops.list = append(list, d)
}

// podAt is for a caller that holds the lock.
func (e *Enforcer) podAt(a netip.Addr) *spec.Pod {
	if !inet.Contains(e.compiler.Input().PodCIDRs, a) {
		return e.compiler.PodAt(a)
	}
	if p, found := e.portAt(a); found && p.pod != nil {
		return &p.pod.Pod
	}
	return nil
}

// mostLookups bounds what one look at the drops costs the API server.
const mostLookups = 20

// recentDrops explains them, the latest first.
func (e *Enforcer) recentDrops(ctx context.Context) []status.Drop {
	e.drops.mu.Lock()
	list := slices.Clone(e.drops.list)
	e.drops.mu.Unlock()

	// A node watches only the Pods that its rules allow, so a stranger has to be asked for.
	found := map[netip.Addr]*spec.Pod{}
	find := func(d drop, a netip.Addr, known *spec.Pod) *spec.Pod {
		if known != nil || !d.world.Endpoint(a, nil).Unclaimed || inet.Contains(d.podCIDRs, a) {
			return known
		}
		if _, asked := found[a]; !asked && len(found) < mostLookups {
			found[a] = nil
			if pod, _ := e.source.PodAt(ctx, a); pod != nil {
				found[a] = &pod.Pod
			}
		}
		if pod := found[a]; pod != nil && pod.Created <= d.last.Unix() {
			return pod
		}
		return nil
	}
	out := []status.Drop{}
	for _, d := range slices.Backward(list) {
		if d.Prefix != string(tables.Forged) {
			d.client, d.server = find(d, d.Source, d.client), find(d, d.Destination, d.server)
		}
		out = append(out, d.explain())
	}
	return out
}

func (d drop) explain() status.Drop {
	port := verdict.Port{Protocol: spec.Protocol(d.Protocol), Number: d.Port}
	out := status.Drop{
		First: d.first, Last: d.last, Packets: d.count, Cause: d.Prefix, Port: port.String(),
		From: party(d.Source, d.client), To: party(d.Destination, d.server),
	}
	switch tables.Cause(d.Prefix) {
	case tables.Forged:
		out.From.Pod = d.sender
		out.Reason = "the pod sent with an address or a MAC that is not its own, as a router, or in a kind of frame that policy cannot judge"
		if !d.Source.IsValid() || d.Protocol == unix.IPPROTO_IP {
			out.Port = "not IP"
		}
	case tables.LinkScope:
		out.From.Pod, out.Reason = d.sender, "broadcast, multicast and link-local packets pass only between pods that no policy selects"
	case tables.Unjudged:
		out.Reason = "no pod was known to have the address on this node"
	case tables.Denied:
		out.Reason = "a pod's address, labels or policies had not reached this node yet; it is allowed by what is known now"
		client, server := endpoint(d.world, d.Source, d.client), endpoint(d.world, d.Destination, d.server)
		for _, direction := range []spec.Direction{spec.Egress, spec.Ingress} {
			own := map[spec.Direction]netip.Addr{spec.Egress: d.Source, spec.Ingress: d.Destination}[direction]
			if x := verdict.Explain(d.policies, direction, client, server, port); !x.Allowed && inet.Contains(d.podCIDRs, own) {
				out.Reason, out.Explanation = x.Direction+": "+x.Reason, &x
				break
			}
		}
	}
	return out
}

func party(a netip.Addr, pod *spec.Pod) status.Party {
	if pod == nil {
		return status.Party{Address: a}
	}
	return status.Party{Address: a, Pod: pod.Namespace + "/" + pod.Name}
}

func endpoint(w *verdict.World, a netip.Addr, pod *spec.Pod) verdict.Endpoint {
	if pod == nil {
		return w.Endpoint(a, nil)
	}
	return w.Endpoint(a, pod.Identity)
}
