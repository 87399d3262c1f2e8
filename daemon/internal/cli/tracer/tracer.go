// Package tracer runs a trace from outside the nodes: it looks the names up, gives the witnesses their orders, and prints the result.
package tracer

import (
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/cli/whois"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
)

const (
	// mostGuesses bounds the nodes that are watched in case a Service picks their pod.
	mostGuesses = 8
	// mostRounds is how often a packet is sent, while it is lost on a node that was not watched.
	mostRounds = 3
	// firstPort is above the range from which Linux picks, so that no connection of the pod's has it.
	firstPort = 61000
)

// Options are the user's.
type Options struct {
	// Families are those that may be used.
	Families []inet.Family
	Wait     time.Duration
}

// Report is what a trace found. Fields are only ever added.
type Report struct {
	From     whois.Party    `json:"from"`
	To       whois.Party    `json:"to"`
	Protocol trace.Protocol `json:"protocol"`
	Port     uint16         `json:"port,omitempty"`
	trace.Result
	Notes []string `json:"notes,omitempty"`
}

type tracer struct {
	names     *whois.Directory
	witnesses *witnesses
	wait      time.Duration
}

// Run sends a small packet and, if that arrives in the cluster, one of the full size.
func Run(ctx context.Context, c *remote.Cluster, q Question, o Options) (Report, error) {
	t := tracer{names: whois.New(c.API), witnesses: newWitnesses(c), wait: o.Wait}
	defer t.witnesses.close()
	course, err := resolve(ctx, c.API, t.names, q, o.Families)
	if err != nil {
		return Report{}, err
	}
	t.witnesses.add(ctx, course.from.Node)
	for _, node := range course.likely {
		if node != "" && len(t.witnesses.byNode) <= mostGuesses {
			t.witnesses.add(ctx, node)
		}
	}
	s := trace.Scene{Sender: course.from.Node, Service: course.service}
	s.Probe = trace.Probe{Protocol: course.protocol, To: netip.AddrPortFrom(course.to.Address, course.port)}
	if !course.fromNode {
		s.Probe.From = course.from.Address
	}

	r := Report{From: course.from, To: course.to, Protocol: course.protocol, Port: course.port}
	t.renew(&s.Probe)
	r.Result, err = t.follow(ctx, &s)
	switch {
	case err != nil:
	case r.Unseen != nil && r.Cause.Name == trace.InTunnel:
		err = t.knock(ctx, &r.Result)
	case r.OK && !r.Outside:
		err = t.tryFull(ctx, s, &r.Result)
	}
	for _, node := range slices.Sorted(maps.Keys(t.witnesses.failed)) {
		r.Notes = append(r.Notes, fmt.Sprintf("%s could not be watched: %v", node, t.witnesses.failed[node]))
	}
	if r.Unwatched != "" && t.witnesses.failed[r.Unwatched] == nil {
		r.Notes = append(r.Notes, fmt.Sprintf("the packet went by %s, which was not watched; trace to the pod for its steps", r.Unwatched))
	}
	return r, err
}

// renew makes a probe the first packet of a new connection.
func (t *tracer) renew(p *trace.Probe) {
	p.Token, p.FromPort, p.Wait = rand.Uint32(), uint16(firstPort+rand.N(1<<16-firstPort)), t.wait
}

// tryFull blames the size only if a small packet passes where the large one does not. A Service may have picked another pod.
func (t *tracer) tryFull(ctx context.Context, s trace.Scene, r *trace.Result) error {
	t.renew(&s.Probe)
	again := s
	s.Probe.Full = true
	full, err := t.follow(ctx, &s)
	if err != nil {
		return err
	}
	if !full.OK && !s.Sent.Smaller && s.Service != nil {
		if *r, err = t.follow(ctx, &again); err != nil || !r.OK {
			return err
		}
		// Conntrack keeps no choice for a packet that was dropped on its first node.
		if again.Destination() != s.Destination() {
			*r = full
			return nil
		}
	}
	r.AddFull(full, s)
	return nil
}

// follow sends a probe, and again while it is lost where no witness was. Conntrack then keeps it on the same way.
func (t *tracer) follow(ctx context.Context, s *trace.Scene) (r trace.Result, err error) {
	for round := 1; ; round++ {
		if err := t.witnesses.observe(s); err != nil {
			return r, err
		}
		if r, err = t.judge(ctx, s); err != nil || r.OK || r.Unwatched == "" {
			return r, err
		}
		if round < mostRounds && t.witnesses.add(ctx, r.Unwatched) {
			continue
		}
		if answered := slices.ContainsFunc(r.Steps, func(s trace.Step) bool { return s.Reply }); !answered {
			r.Unseen, r.Cause = nil, &trace.Cause{
				Name: trace.Unknown, Node: r.Unwatched, Text: "it leaves for this node, which could not be watched, and no answer comes back",
				Fix: "check that the node is up; kubectl k3snet status says more",
			}
		}
		return r, nil
	}
}

// judge reads the Nodes before it blames a route. A Service's pod may have its node's address, which needs none of k3snet's.
func (t *tracer) judge(ctx context.Context, s *trace.Scene) (r trace.Result, err error) {
	if s.Owners, err = t.owners(ctx, *s); err != nil {
		return r, err
	}
	if r = trace.Judge(*s); r.OK || r.Cause.Name != trace.NoRoute {
		return r, nil
	}
	if err = t.names.LoadNodes(ctx); err == nil {
		s.Owners, err = t.owners(ctx, *s)
	}
	return trace.Judge(*s), err
}

// owners names the addresses in what was seen. Only those that the packet was sent to are worth a question to the API.
func (t *tracer) owners(ctx context.Context, s trace.Scene) (map[netip.Addr]trace.Owner, error) {
	var all []netip.Addr
	destinations := []netip.Addr{s.Probe.To.Addr()}
	for _, v := range s.Visits {
		for _, at := range v.Sightings {
			to := at.Packet.To.Addr()
			all = append(all, at.Packet.From.Addr(), to)
			if !at.Reply && !at.Wrapped && !slices.Contains(destinations, to) {
				destinations = append(destinations, to)
			}
		}
	}
	for _, a := range destinations {
		if err := lookUp(ctx, t.names, a); err != nil {
			return nil, err
		}
	}
	owners := map[netip.Addr]trace.Owner{}
	for _, a := range slices.Concat(destinations, all) {
		p := t.names.At(a)
		owners[a] = trace.Owner{Name: p.Title(), Node: p.Node, Host: p.Kind == whois.IsNode}
	}
	return owners, nil
}

// knock finds out what stops an encrypted tunnel, by a datagram to its port.
func (t *tracer) knock(ctx context.Context, r *trace.Result) error {
	s := trace.Scene{Sender: r.Cause.Node, Knock: true, Probe: trace.Probe{Protocol: trace.UDP, To: r.Unseen.Endpoint}}
	t.renew(&s.Probe)
	knock, err := t.follow(ctx, &s)
	switch {
	case knock.Cause != nil && knock.Cause.Name == trace.NoListener:
		r.Cause.Text, r.Cause.Fix = knock.Cause.Text, "WireGuard is not up there; kubectl k3snet status says why"
	case knock.Cause != nil:
		knock.Cause.Reply, r.Cause = r.Cause.Reply, knock.Cause
	case knock.OK && !knock.Outside:
		r.Cause.Text = fmt.Sprintf("it does not come out of WireGuard, though a datagram to %s arrives", r.Unseen.Endpoint)
		r.Cause.Fix = "trace the other way, in case the answers to the handshake are lost; kubectl k3snet doctor compares the nodes' settings"
	}
	return err
}

// Print writes the steps, and then the verdict.
func (r Report) Print(w io.Writer) error {
	var b strings.Builder
	palette, table := terminal.PaletteFor(w), tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, s := range r.Steps {
		colour := map[bool]terminal.Colour{false: terminal.Default, true: terminal.Grey}[s.Reply]
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", terminal.Plain(s.Node), terminal.Plain(s.What), palette.Paint(colour, s.Text))
	}
	_ = table.Flush()
	for _, note := range r.Notes {
		fmt.Fprintln(&b, "Note:", terminal.Plain(note))
	}
	if c := r.Cause; c == nil {
		fmt.Fprintln(&b, palette.Paint(terminal.Green, "OK:"), terminal.Plain(r.Summary))
	} else {
		verdict := map[bool]string{false: "STOPPED", true: "REPLY LOST"}[c.Reply]
		if c.Node != "" {
			verdict += " at " + c.Node
		}
		fmt.Fprintf(&b, "%s %s\nFix: %s\n", palette.Paint(terminal.Red, verdict+":"), terminal.Plain(c.Text), terminal.Plain(c.Fix))
	}
	_, err := io.WriteString(w, b.String())
	return err
}
