package trace

import (
	"fmt"
	"net/netip"
)

// Step is one thing that a node did to the packet or to its reply.
type Step struct {
	Node string `json:"node"`
	// What is send, arrive, dnat, policy, route, masquerade, tunnel, deliver, reply, nat or size.
	What  string `json:"what"`
	Text  string `json:"text"`
	Reply bool   `json:"reply,omitempty"`
}

// plain leaves out the port that ICMP does not have.
func plain(a netip.AddrPort) string {
	if a.Port() == 0 {
		return a.Addr().String()
	}
	return a.String()
}

// named adds whose the address is.
func (s Scene) named(a netip.AddrPort) string {
	if name := s.Owners[a.Addr()].Name; name != "" {
		return fmt.Sprintf("%s (%s)", plain(a), name)
	}
	return plain(a)
}

func (s Scene) nameOr(a netip.Addr) string {
	if name := s.Owners[a].Name; name != "" {
		return name
	}
	return a.String()
}

func (s Scene) steps(v Visit) (steps []Step) {
	first := v.Sightings[0]
	add := func(what, format string, args ...any) {
		steps = append(steps, Step{v.Node, what, fmt.Sprintf(format, args...), first.Reply})
	}
	switch p := first.Packet; {
	case first.Wrapped:
		add("arrive", "on %s, in VXLAN from %s", first.In, p.From.Addr())
	case first.Hook == Prerouting && s.Owners[p.From.Addr()].Node != v.Node:
		add("arrive", "on %s: %s from %s", first.In, p.Kind, plain(p.From))
	case first.Reply:
		add("reply", "%s from %s", p.Kind, s.named(p.From))
	default:
		add("send", "%s from %s to %s", p.Kind, s.named(p.From), s.named(p.To))
	}

	var before Sighting
	for _, now := range v.Sightings {
		if now.Wrapped {
			continue
		}
		if what, text := s.translation(before, now); what != "" {
			add(what, "%s", text)
		}
		before = now
		for _, d := range now.Policy {
			add("policy", "%s %s: %s", d.Direction, map[bool]string{true: "allowed", false: "denied"}[d.Allowed], d.Reason)
		}
		if now.Hook == Postrouting && !now.End && v.Route != nil {
			add("route", "%s", v.Route.Text)
		}
	}
	if v.Tunnel != nil {
		add("tunnel", "%s", v.Tunnel)
	}
	if port, toPod := v.At(Place{Hook: ToPod, End: true}); v.Delivered() && toPod {
		add("deliver", "to %s, on %s", s.nameOr(before.Packet.To.Addr()), port.Out)
	} else if v.Delivered() {
		add("deliver", "to the node itself")
	}
	return steps
}

// translation says what NAT has done between two sightings, if anything. A hook changes only one end.
func (s Scene) translation(before, now Sighting) (what, text string) {
	was, is := before.Packet, now.Packet
	switch {
	case !was.To.IsValid():
	case now.Reply && was.To != is.To:
		what, text = "nat", fmt.Sprintf("destination %s is %s again", plain(was.To), plain(is.To))
	case now.Reply && was.From != is.From:
		what, text = "nat", fmt.Sprintf("source %s is %s again", plain(was.From), plain(is.From))
	case was.To != is.To:
		what, text = "dnat", "to "+s.named(is.To)
	case was.From != is.From:
		what, text = "masquerade", "as "+plain(is.From)
	}
	if before.NAT != nil {
		text += fmt.Sprintf(", by chain %s of table %s", before.NAT.Chain, before.NAT.Table)
	}
	return what, text
}
