package flowlist

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/cli/whois"
	"k3snet.io/k3snet/daemon/internal/flows"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// Page is all that the nodes know, or one node's news. Fields are only ever added.
type Page struct {
	Time   time.Time `json:"time"`
	Flows  []Flow    `json:"flows"`
	Drops  []Drop    `json:"drops"`
	Guards []Guard   `json:"guards"`
	// Failed has the nodes that could not be asked. Notes say why, and what else is missing.
	Failed []string `json:"failed,omitempty"`
	Notes  []string `json:"notes,omitempty"`

	later bool
}

// Flow counts the connections from one party to a port of another.
type Flow struct {
	From whois.Party `json:"from"`
	To   whois.Party `json:"to"`
	// Port is like 80/tcp, or icmp.
	Port string `json:"port"`
	// Service is NAMESPACE/NAME:PORT, if the client asked for one.
	Service     string `json:"service,omitempty"`
	Connections int    `json:"connections"`
	Unanswered  int    `json:"unanswered"`
}

// Drop counts the packets that network policy has logged as dropped. With Audit they were let through.
type Drop struct {
	Node    string      `json:"node"`
	Last    time.Time   `json:"last"`
	From    whois.Party `json:"from"`
	To      whois.Party `json:"to"`
	Port    string      `json:"port"`
	Packets uint64      `json:"packets"`
	Cause   string      `json:"cause"`
	Reason  string      `json:"reason"`
	Audit   bool        `json:"audit,omitempty"`
}

// Guard counts the packets that a kind of k3snet's rules has dropped on a node, whoever sent them.
type Guard struct {
	Node    string `json:"node"`
	Kind    string `json:"kind"`
	Packets uint64 `json:"packets"`
}

var guardReasons = map[string]string{
	ruleset.DropStranger:  "VXLAN from a host that is no node",
	ruleset.DropFromPod:   "VXLAN from a pod",
	ruleset.DropCleartext: "pod traffic outside the tunnel or the uplink that it must take",
	ruleset.DropInvalid:   "packets of no known connection, which would leave with a pod's address",
}

func (l *lister) page(all ...news) Page {
	p := Page{Time: time.Now(), Flows: []Flow{}, Drops: []Drop{}, Guards: []Guard{}}
	for _, n := range all {
		switch {
		case n.err != nil:
			delete(l.asked, n.node)
			p.Failed, p.Notes = append(p.Failed, n.node), append(p.Notes, fmt.Sprintf("%s is missing: %v", n.node, n.err))
		case n.batch.Omitted > 0:
			p.Notes = append(p.Notes, fmt.Sprintf("%s has %d more connections than are shown; name a namespace or a pod", n.node, n.batch.Omitted))
		case n.batch.Lost:
			p.Notes = append(p.Notes, n.node+" has more new connections than can be followed")
		}
	}
	for _, n := range all {
		for _, f := range n.batch.Flows {
			if row, shown := l.flow(n.node, f); shown {
				p.Flows = append(p.Flows, row)
			}
		}
		for _, d := range n.batch.Drops {
			from, to := l.party(d.From, d.FromPod), l.party(d.To, d.ToPod)
			if l.selects(from) || l.selects(to) {
				p.Drops = append(p.Drops, Drop{n.node, d.Last, from, to, d.Port, d.Packets, d.Cause, d.Reason, d.Audit})
			}
		}
		for _, kind := range slices.Sorted(maps.Keys(n.batch.Guards)) {
			p.Guards = append(p.Guards, Guard{n.node, kind, n.batch.Guards[kind]})
		}
	}
	slices.SortFunc(p.Flows, func(a, b Flow) int {
		return cmp.Or(cmp.Compare(a.From.Title(), b.From.Title()), a.From.Address.Compare(b.From.Address),
			cmp.Compare(a.To.Title(), b.To.Title()), a.To.Address.Compare(b.To.Address),
			cmp.Compare(a.Port, b.Port), cmp.Compare(a.Service, b.Service))
	})
	slices.SortFunc(p.Drops, func(a, b Drop) int { return a.Last.Compare(b.Last) })
	return p
}

func (l *lister) flow(node string, f flows.Flow) (row Flow, shown bool) {
	protocol := spec.Protocol(f.Protocol)
	row = Flow{
		From: l.names.At(f.Client), To: l.names.At(f.Server.Addr()), Port: verdict.Port{Protocol: protocol, Number: f.Server.Port()}.String(),
		Connections: f.Connections, Unanswered: f.Unanswered,
	}
	if s, port := l.names.ServiceAt(f.Target, verdict.ProtocolName(protocol)); s != nil {
		row.Service = fmt.Sprintf("%s/%s:%d", s.Metadata.Namespace, s.Metadata.Name, port.Port)
	}
	// Both ends' nodes track a connection, and the client's knows the Service.
	toldTwice := row.From.Kind != whois.IsNode && row.From.Node != node && l.asked[row.From.Node]
	return row, !toldTwice && (l.selects(row.From) || l.selects(row.To))
}

// party prefers the pod that had the address at the time.
func (l *lister) party(a netip.Addr, pod string) whois.Party {
	p := l.names.At(a)
	if namespace, name, isPod := strings.Cut(pod, "/"); isPod {
		p.Kind, p.Namespace, p.Name = whois.IsPod, namespace, name
	}
	return p
}

func short(p whois.Party) string {
	switch {
	case p.Kind != "":
		return strings.TrimPrefix(p.Title(), "pod ")
	case p.Address.IsValid():
		return p.Address.String()
	}
	return "?"
}

func (p Page) empty() bool { return len(p.Flows)+len(p.Drops)+len(p.Guards) == 0 }

// Print writes a table. Pages that follow have no heading.
func (p Page) Print(w io.Writer, o Options) error {
	var b strings.Builder
	// The least width keeps most pages that follow in line with the first.
	table := tabwriter.NewWriter(&b, map[bool]int{true: 14}[o.Follow], 0, 2, ' ', 0)
	row := func(cells ...any) {
		texts := make([]string, len(cells))
		for i, cell := range cells {
			texts[i] = terminal.Plain(fmt.Sprint(cell))
		}
		_, _ = fmt.Fprintln(table, strings.Join(texts, "\t"))
	}
	switch empty := p.empty(); {
	case p.later:
	case empty && !o.Follow && o.Drops:
		row("k3snet has logged no drop. kubectl k3snet trace finds those of other firewalls.")
	case empty && !o.Follow:
		row("No connection is tracked.")
	case o.Drops:
		row("LAST", "NODE", "FROM", "TO", "PORT", "PACKETS", "REASON")
	default:
		row("FROM", "TO", "PORT", "SERVICE", "CONNECTIONS", "UNANSWERED")
	}
	for _, f := range p.Flows {
		unanswered := map[bool]any{false: f.Unanswered, true: "-"}[p.later]
		row(short(f.From), short(f.To), f.Port, cmp.Or(f.Service, "-"), f.Connections, unanswered)
	}
	for _, d := range p.Drops {
		audit := map[bool]string{true: "only audited; "}[d.Audit]
		row(d.Last.Local().Format(time.TimeOnly), d.Node, short(d.From), short(d.To), d.Port, d.Packets, audit+d.Reason)
	}
	for _, g := range p.Guards {
		row("-", g.Node, "-", "-", "-", g.Packets, cmp.Or(guardReasons[g.Kind], g.Kind))
	}
	_ = table.Flush()
	_, err := io.WriteString(w, b.String())
	return err
}
