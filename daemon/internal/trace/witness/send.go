package witness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/tc"
)

const icmpSize = 8

// send returns once the probe's fate is known here, or its time is up.
func (w *witness) send(ctx context.Context) (sent trace.Sent, err error) {
	if w.probe.From.IsValid() {
		sent, err = w.sendAsPod()
	} else {
		sent, err = w.sendAsNode()
	}
	if err != nil || sent.Cause != nil || sent.Smaller {
		return sent, err
	}
	for deadline := time.Now().Add(w.probe.Wait); ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		late := time.Now().After(deadline)
		if err := w.tracer.Drain(w.log.note); err != nil {
			return sent, err
		}
		if late || w.log.settled || w.log.split {
			break
		}
	}
	if sent.Smaller = w.log.split; len(w.log.entries) == 0 && w.probe.From.IsValid() {
		sent.Cause = w.unsent()
	}
	return sent, nil
}

func (p probe) size(mtu int) int {
	size := packet.HeaderSize[p.family] + smallest
	if p.Full {
		return max(size, mtu)
	}
	return size
}

func (w *witness) sendAsNode() (trace.Sent, error) {
	to := w.probe.To.Addr()
	path, err := w.routing.PathTo(to)
	if err != nil {
		return trace.Sent{Cause: w.noRoute(to)}, nil
	}
	link, err := w.routing.LinkByIndex(path.Link)
	if err != nil {
		return trace.Sent{}, err
	}
	// NAT may lead to a pod, by a way with less room than the first.
	sent := trace.Sent{Size: w.probe.size(min(cmp.Or(int(path.MTU), link.MTU), w.settings.MTU))}
	if err = packet.SendIP(to, w.probe.build(path.Source, sent.Size)); errors.Is(err, unix.EMSGSIZE) {
		sent.Smaller, err = true, nil
	}
	return sent, err
}

// sendAsPod has the pod itself send, though we cannot enter it. The pod gets a ping that seems to come from the
// destination, and answers by its own routes. As that answer comes out of the pod, a rule gives it the probe's headers.
func (w *witness) sendAsPod() (trace.Sent, error) {
	p := w.probe
	bridge, port, far, err := w.portOf(p.From)
	if err != nil {
		return trace.Sent{}, err
	}
	// An IFB takes the pod's packets past the only hook at which the kernel lets them be rewritten.
	ifbs, _ := w.routing.Links("ifb")
	if slices.ContainsFunc(ifbs, func(l rtnl.Link) bool { return tc.Redirects(port.Index, l.Index) }) {
		return trace.Sent{}, errors.New("a trace cannot start at a pod with an egress bandwidth limit; trace from another pod of its node")
	}
	wanted, headers := p.build(p.From, p.size(far.MTU)), packet.HeaderSize[p.family]+icmpSize

	// One ping is from the gateway, to tell a pod without a route from one that answers none.
	borrowed, control := word(^p.Token), word(^p.Token^1)
	answers := func(id []byte) nft.Exprs {
		return slices.Concat(nft.EtherType.Is(nft.Port(p.family.EtherType())...), nft.Protocol.Is(packet.ICMP[p.family]),
			nft.Transport(0, 1).Is(packet.EchoReply[p.family]), nft.Transport(4, 4).Is(id...))
	}
	lengthAt := [2]uint32{2, 4}[p.family]
	whole := nft.Network(lengthAt, 2).Is(wanted[lengthAt:][:2]...)
	start := nft.Chain{Name: string(trace.Start), Base: lookouts[string(trace.Start)].base(), Rules: []nft.Rule{
		nft.NewRule("", answers(borrowed), whole, nft.Overwrite(packet.EthernetSize, wanted[:headers]), sees(sawProbe)),
		nft.NewRule("", answers(borrowed), sees(sawFragment)),
		nft.NewRule("", answers(control), sees(sawPing)),
	}}
	start.Base.Device = port.Name
	drop := []nft.Rule{nft.NewRule("", nft.Then(nft.Drop))}
	chains := []nft.Chain{start, {Name: sawProbe}, {Name: sawPing, Rules: drop}, {Name: sawFragment, Rules: drop}}
	if err := w.hold(nft.Table{ID: nft.TableID{Family: nft.Netdev, Name: p.table()}, Chains: chains}); err != nil {
		return trace.Sent{}, err
	}

	socket, err := packet.Open()
	if err != nil {
		return trace.Sent{}, err
	}
	defer socket.Close()
	ping := func(from netip.Addr, id, payload []byte) error {
		echo := slices.Concat([]byte{packet.EchoRequest[p.family], 0, 0, 0}, id, payload)
		frame := packet.Frame(bridge.MAC, far.MAC, p.family, packet.IP(from, p.From, packet.ICMP[p.family], echo))
		if err := socket.Send(port.Index, p.family.EtherType(), frame); err != nil {
			return fmt.Errorf("sending %d bytes to the pod on %s, whose MTU is %d: %w", len(wanted), port.Name, port.MTU, err)
		}
		return nil
	}
	gateway := inet.First(w.settings.PodCIDRs, p.family).Addr().Next()
	return trace.Sent{Size: len(wanted)}, cmp.Or(ping(gateway, control, nil), ping(p.To.Addr(), borrowed, wanted[headers:]))
}

// portOf finds both ends of the veth of the pod that has an address.
func (w *witness) portOf(a netip.Addr) (bridge, port, far rtnl.Link, err error) {
	if bridge, err = w.routing.LinkByName(w.settings.Bridge); err != nil {
		return bridge, port, far, err
	}
	veths, err := w.routing.Links("veth")
	if err != nil {
		return bridge, port, far, err
	}
	i := slices.IndexFunc(veths, func(l rtnl.Link) bool { return l.Master == bridge.Index && w.leadsTo(l, a) })
	if i < 0 || !inet.Contains(w.settings.PodCIDRs, a) {
		return bridge, port, far, fmt.Errorf("no pod on the bridge %s has the address %s in this node's range; restart the pod", bridge.Name, a)
	}
	far, err = w.routing.FarLink(veths[i])
	return bridge, veths[i], far, err
}

func (w *witness) leadsTo(port rtnl.Link, a netip.Addr) bool {
	addresses, _ := w.routing.FarAddresses(port) // a pod that is going has none
	return slices.ContainsFunc(addresses, func(have rtnl.Address) bool { return have.Prefix.Addr() == a })
}

// unsent says why the pod has not answered.
func (w *witness) unsent() *trace.Cause {
	to := w.probe.To.Addr()
	switch {
	case !w.log.pinged:
		return &trace.Cause{
			Name: trace.InPod, Text: "the pod does not answer a ping from its gateway, and a trace borrows that answer to send as the pod",
			Fix: "look at the pod's link, routes and firewall. If it ignores pings on purpose, trace from another pod",
		}
	case inet.Contains(w.settings.PodCIDRs, to):
		return noPod(to)
	}
	return &trace.Cause{
		Name: trace.InPod, Text: fmt.Sprintf("the pod answers its gateway, but sends nothing for %s to this node", to),
		Fix: "look at the routes and the firewall inside the pod",
	}
}

func noPod(a netip.Addr) *trace.Cause {
	return &trace.Cause{
		Name: trace.NoNeighbour, Text: fmt.Sprintf("no pod answers to the address %s", a),
		Fix: "check the address. If the API gives it to a running pod, restart that pod",
	}
}
