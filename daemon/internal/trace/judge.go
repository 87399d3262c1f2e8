package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
)

// Scene is all that is known of one probe.
type Scene struct {
	Probe Probe
	Sent  Sent
	// Sender is the node that sent it, and one of Watched.
	Sender  string
	Watched []string
	Visits  []Visit
	Owners  map[netip.Addr]Owner
	// Service is set if the probe is for one.
	Service *Service
	// Knock is set if the probe stands in for the packets of an encrypted tunnel, which cannot be told apart.
	Knock bool
}

// Owner is who has an address. One in a node's range that no pod has has only a Node.
type Owner struct {
	// Name is like "pod shop/db".
	Name, Node string
	// Host is set if the address is the node's own.
	Host bool
}

// Service is what the API says of one.
type Service struct {
	Namespace, Name string
	// Ready counts the endpoints that serve the probe's port and family.
	Ready int
}

// Result is the verdict on a probe.
type Result struct {
	OK    bool   `json:"ok"`
	Steps []Step `json:"steps"`
	// Summary is set if it is OK, and Cause if not.
	Summary string `json:"summary,omitempty"`
	Cause   *Cause `json:"cause,omitempty"`

	// Unwatched is a node that the packet went to, and that may know more.
	Unwatched string `json:"-"`
	// Unseen is set if an encrypted tunnel lost the packet, or its reply, on the Cause's node.
	Unseen *Tunnel `json:"-"`
	// Outside is set if the packet has left the cluster.
	Outside bool `json:"-"`
}

// Judge tells the probe's story.
func Judge(s Scene) (r Result) {
	out, back := leg(s.Visits, false), leg(s.Visits, true)
	if len(out) == 0 {
		r.Steps, r.Cause = []Step{}, cmp.Or(s.Sent.Cause, &Cause{Name: Unknown, Text: "the packet was not seen to leave", Fix: "try again"})
		r.Cause.Node = s.Sender
		r.Cause = s.blameService(nil, r.Cause)
		return r
	}
	for _, v := range out {
		r.Steps = append(r.Steps, s.steps(v)...)
	}
	end := out[len(out)-1]
	_, packet := end.inner()
	next := s.Owners[packet.To.Addr()].Node
	var answer Packet
	if len(back) > 0 {
		answer, _ = back[0].inner()
	}

	lost := s.loss(end)
	if slices.Contains([]Kind{SYNACK, Datagram, EchoReply}, answer.Kind) {
		lost = nil // it has arrived, by a way that no lookout knows
	}
	gone := lost == nil && !end.Delivered()
	r.Outside = gone && next == ""
	if gone && next != "" && !slices.Contains(s.Watched, next) {
		r.Unwatched = next
	}
	switch {
	case answer.Kind == TooBig && back[len(back)-1].Delivered():
		r.Summary = fmt.Sprintf("%s has the sender keep its packets to %d bytes", answer.From.Addr(), answer.MTU)
	case lost != nil:
		r.Cause = lost
	case len(back) > 0 && (!gone || r.Outside || r.Unwatched != "" || !isError(answer.Kind)):
		s.followReply(&r, out, back, packet)
	case gone && !r.Outside:
		r.Cause, r.Unseen = s.between(end, next), encrypted(end)
		if len(back) > 0 {
			r.Cause.Text += fmt.Sprintf("; %s answers with %s", answer.From.Addr(), answer.Kind)
		}
	default:
		r.Summary, r.Cause = s.silence(end, packet, r.Outside)
	}
	r.Cause = s.blameService(out, r.Cause)
	if r.OK = r.Cause == nil; !r.OK {
		r.Summary = ""
	}
	return r
}

func isError(k Kind) bool {
	return slices.Contains([]Kind{ClosedPort, TooBig, Expired, Prohibited, Unreachable}, k)
}

func encrypted(v Visit) *Tunnel {
	if v.Tunnel != nil && v.Tunnel.Encrypted {
		return v.Tunnel
	}
	return nil
}

// loss returns why the packet has ended in a node, or nil if it was delivered or has left.
func (s Scene) loss(v Visit) (c *Cause) {
	last := v.Last()
	switch at, stopped := v.Stopped(); {
	case stopped:
		c = s.byRule(v, at)
	case v.Obstacle != nil:
		c = new(*v.Obstacle)
	case v.Delivered(), last.Hook == Postrouting && last.End:
		return nil
	case last.Wrapped && last.Hook == Input && last.End:
		c = &Cause{
			Name: InTunnel, Text: fmt.Sprintf("VXLAN arrives at UDP port %d, and no tunnel device takes it", last.Packet.To.Port()),
			Fix: "give all nodes the same vxlan.port and vxlan.vni; if they have, try vxlan.checksumOffload: false",
		}
	default:
		c = &Cause{
			Name: Unknown, Text: fmt.Sprintf("it was last seen at the hook %s, and no rule of nftables or iptables dropped it", last.Hook),
			Fix: "look for a full conntrack table in dmesg, and for tc filters, ebtables-legacy rules or IPsec policies",
		}
	}
	c.Node, c.Reply = v.Node, last.Reply
	return c
}

// between is the cause of a packet that has left one node, and has not reached the next.
func (s Scene) between(v Visit, next string) *Cause {
	last := v.Last()
	c := &Cause{Node: v.Node, Reply: last.Reply}
	_, packet := v.inner()
	to := packet.To.Addr()
	switch {
	case v.Tunnel != nil || s.Knock:
		port := s.Probe.To.Port()
		if v.Tunnel != nil {
			port = v.Tunnel.Endpoint.Port()
		}
		c.Name, c.Text = InTunnel, fmt.Sprintf("the tunnel's packets (UDP port %d) leave %s, and do not arrive at %s", port, v.Node, next)
		c.Fix = fmt.Sprintf("open UDP port %d from %s to %s in the firewall or security group between them", port, v.Node, next)
	case v.Route != nil && !v.Route.Ours && !s.Owners[to].Host:
		c.Name, c.Text = NoRoute, fmt.Sprintf("it takes the route %s, which is not k3snet's, and does not arrive at %s", v.Route.Text, next)
		c.Fix = "run kubectl k3snet doctor, which says why k3snet's route is missing or loses. " +
			"Under backend external, give the network the routes of kubectl k3snet routes"
	default:
		c.Name, c.Text = InUnderlay, fmt.Sprintf("it leaves by %s, and does not arrive at %s", last.Out, next)
		c.Fix = fmt.Sprintf("have the network between the nodes pass packets from %s to %s: look at its firewall and source checks",
			packet.From.Addr(), to)
	}
	return c
}

// followReply is for a packet that has been answered.
func (s Scene) followReply(r *Result, out, back []Visit, asked Packet) {
	for _, v := range back {
		r.Steps = append(r.Steps, s.steps(v)...)
	}
	answer, _ := back[0].inner()
	end, who := back[len(back)-1], s.nameOr(asked.To.Addr())
	switch lost := s.loss(end); {
	case lost != nil:
		r.Cause = lost
	case !end.Delivered():
		// A reply goes back by the nodes that the packet came by.
		i := slices.IndexFunc(out, func(v Visit) bool { return v.Node == end.Node })
		r.Cause, r.Unseen = s.between(end, out[max(i-1, 0)].Node), encrypted(end)
	case answer.Kind == Reset, answer.Kind == ClosedPort:
		r.Cause = &Cause{
			Name: NoListener, Node: s.Owners[asked.To.Addr()].Node,
			Text: fmt.Sprintf("nothing listens on port %d/%s of %s, which answers with %s", asked.To.Port(), s.Probe.Protocol, who, answer.Kind),
			Fix:  "the network is in order. Check the port, and that the program listens on that address and not only on localhost",
		}
	case isError(answer.Kind):
		r.Cause = &Cause{
			Name: Refused, Node: out[len(out)-1].Node, Text: fmt.Sprintf("%s answers with %s", s.nameOr(answer.From.Addr()), answer.Kind),
			Fix: fmt.Sprintf("look at the routes and the firewall of %s", answer.From.Addr()),
		}
	default:
		r.Summary = who + " answers"
	}
}

// silence is for a packet that has gone as far as can be seen.
func (s Scene) silence(end Visit, p Packet, outside bool) (summary string, _ *Cause) {
	who := s.nameOr(p.To.Addr())
	c := &Cause{Name: NoAnswer, Node: end.Node}
	switch first, _ := end.inner(); {
	case s.Probe.Protocol == UDP && outside:
		return fmt.Sprintf("it leaves the cluster for %s; no answer came, which over UDP is no fault", who), nil
	case s.Probe.Protocol == UDP:
		return fmt.Sprintf("it reaches %s; no answer came, which over UDP is no fault", who), nil
	case !outside:
		c.Text = fmt.Sprintf("it reaches %s, which does not answer within %s", who, s.Probe.Wait)
		c.Fix = "look at the firewall and the routes inside " + who
	default:
		c.Text = fmt.Sprintf("it leaves the cluster by %s as %s, and nothing comes back within %s", end.Last().Out, p.From.Addr(), s.Probe.Wait)
		c.Fix = fmt.Sprintf("look at %s and the network on the way to it; for a distant host, raise --wait", who)
		if s.Probe.From.IsValid() && first.From.Addr() == p.From.Addr() {
			c.Fix = fmt.Sprintf("it keeps the pod's address: give the network a route back to the pods, or have it masqueraded "+
				"(the settings masquerade.%s and masquerade.nonMasqueradeCIDRs)", strings.ToLower(inet.FamilyOf(p.From.Addr()).String()))
		}
	}
	return "", c
}

// blameService puts a Service's fault in place of what came of it.
func (s Scene) blameService(out []Visit, c *Cause) *Cause {
	if s.Service == nil || c != nil && c.Name == InPod {
		return c
	}
	// A node's port is translated on that node, and any other address on the sender's.
	node, reached := cmp.Or(s.Owners[s.Probe.To.Addr()].Node, s.Sender), len(out) == 0 && !s.Probe.From.IsValid()
	for _, v := range out {
		if _, last := v.inner(); last.To.IsValid() && last.To != s.Probe.To {
			return c
		}
		passedNAT := func(at Sighting) bool { return !at.Wrapped && at.End && (at.Hook == Prerouting || at.Hook == Output) }
		reached = reached || v.Node == node && slices.ContainsFunc(v.Sightings, passedNAT)
	}
	name := s.Service.Namespace + "/" + s.Service.Name
	byProxy := c != nil && c.Rule != nil && c.Rule.Manager == KubeProxy
	// IPVS translates only after the input hook's filters.
	beforeIPVS := c != nil && c.Rule != nil && !byProxy && len(out) > 0 && out[len(out)-1].Last().Hook == Input
	answered := c == nil && len(leg(s.Visits, true)) > 0
	blame := &Cause{Node: node}
	if byProxy {
		blame.Rule = c.Rule
	}
	switch {
	case answered, !reached && !byProxy, beforeIPVS:
		return c
	case s.Service.Ready == 0:
		blame.Name, blame.Text = NoEndpoints, fmt.Sprintf("the Service %s has no ready endpoint for this port", name)
		blame.Fix = fmt.Sprintf("make its selector and targetPort match a pod that is ready; see: kubectl -n %s describe service %s",
			s.Service.Namespace, s.Service.Name)
	default:
		blame.Name, blame.Text = NoProxyRule, fmt.Sprintf("the Service %s has ready endpoints, but no rule here leads to one", name)
		blame.Fix = "check that kube-proxy runs on " + node + ". If the Service's traffic policy is Local, it needs a pod on this node"
	}
	return blame
}

// Destination returns where the probe was last bound, after all translation.
func (s Scene) Destination() (to netip.AddrPort) {
	for _, v := range leg(s.Visits, false) {
		_, last := v.inner()
		to = cmp.Or(last.To, to)
	}
	return to
}

// AddFull completes the result of a small probe with that of one of the full size.
func (r *Result) AddFull(full Result, s Scene) {
	size := s.Sent.Size
	note := func(format string, args ...any) {
		r.Steps = append(r.Steps, Step{Node: s.Sender, What: "size", Text: fmt.Sprintf(format, args...)})
	}
	tooBig := slices.ContainsFunc(leg(s.Visits, true), func(v Visit) bool { return v.Last().Packet.Kind == TooBig })
	switch c := full.Cause; {
	case s.Sent.Smaller:
		note("a full-sized packet (%d bytes) was not sent, since the sender keeps to smaller ones on this path", size)
	case full.Unwatched != "" && c != nil && c.Name == Unknown:
		note("a full-sized packet (%d bytes) got no answer, and %s could not be watched", size, full.Unwatched)
	case c == nil && tooBig:
		note("a full-sized packet (%d bytes) is too large: %s", size, full.Summary)
	case c == nil, c.Name == NoListener:
		note("a full-sized packet (%d bytes) arrives too", size)
	case c.Rule != nil:
		r.OK, r.Summary, r.Cause = false, "", c
		c.Text = fmt.Sprintf("a small packet passes, but not a full-sized one (%d bytes): %s", size, c.Text)
	default:
		where := "on " + c.Node
		if slices.Contains([]Name{InTunnel, InUnderlay, NoRoute}, c.Name) {
			where = "between " + c.Node + " and the next node"
		}
		r.OK, r.Summary, r.Cause = false, "", &Cause{
			Name: TooLarge, Node: c.Node, Reply: c.Reply,
			Text: fmt.Sprintf("a small packet passes, but a full-sized one (%d bytes) is lost %s", size, where),
			Fix:  "raise the MTU of the links on the way, or lower k3snet's setting mtu; kubectl k3snet status has the size that passes",
		}
	}
}
