package witness

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// daemonTimeout bounds a question to the daemon, without whose answer a trace only says less.
const daemonTimeout = 3 * time.Second

// report ends the watch, and asks the kernel about what was seen.
func (w *witness) report(ctx context.Context) ([]trace.Visit, error) {
	if err := w.release(); err != nil {
		return nil, err
	}
	if err := w.tracer.Drain(w.log.note); err != nil {
		return nil, err
	}
	bridge, _ := w.routing.LinkByName(w.settings.Bridge) // without one no link is a pod's
	var sightings []trace.Sighting
	for _, e := range w.log.entries {
		in, _ := w.routing.LinkByIndex(e.in) // zero stands for none
		out, _ := w.routing.LinkByIndex(e.out)
		// The lookouts see the host's other bridges too, and each port that a frame is flooded to.
		elsewhere := e.Hook == trace.FromPod && in.Master != bridge.Index ||
			e.Hook == trace.ToPod && (out.Master != bridge.Index || !w.leadsTo(out, e.Packet.To.Addr()))
		if elsewhere && e.stop == nil {
			continue
		}
		s := e.Sighting
		s.In, s.Out, s.Policy = in.Name, out.Name, w.decisions(ctx, e)
		if e.stop != nil {
			s.Stops = []trace.Rule{w.stopper(ctx, *e.stop)}
		}
		if e.accept != nil && !e.Reply && slices.Contains([]trace.Hook{trace.Prerouting, trace.Output, trace.Postrouting}, e.Hook) {
			if r, listed := w.lookUp(*e.accept); listed.Translates() {
				s.NAT = &r
			}
		}
		sightings = append(sightings, s)
	}
	visits := trace.Split(sightings)
	for i := range visits {
		v := &visits[i]
		if last := &v.Sightings[len(v.Sightings)-1]; !last.End && last.Stops == nil {
			last.Stops = w.legacyStoppers(ctx, *last)
		}
		w.addRouting(ctx, v)
		if at, stopped := v.Stopped(); stopped && !at.Wrapped {
			v.Pods, v.PodsCaveat = daemonStatus(ctx).PodRange(w.settings.ClusterCIDRs, w.probe.family)
		}
	}
	return visits, nil
}

// daemonStatus returns an empty one if the daemon does not answer.
func daemonStatus(ctx context.Context) *status.Status {
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	if s, err := status.Fetch(ctx); err == nil {
		return s
	}
	return &status.Status{}
}

// lookUp finds the rule behind a verdict. One that has gone keeps its handle.
func (w *witness) lookUp(t nft.Traced) (r trace.Rule, listed nft.ListedRule) {
	r = trace.Rule{Tool: trace.NFT, Table: t.Table.String(), Chain: t.Chain, Handle: t.Handle}
	rules, _ := w.reader.Rules(t.Table, t.Chain)
	if i := slices.IndexFunc(rules, func(r nft.ListedRule) bool { return r.Has(t.Handle) }); i >= 0 {
		listed, r.Number, r.Text = rules[i], i+1, rules[i].Comment
	}
	return r, listed
}

func (w *witness) stopper(ctx context.Context, t nft.Traced) trace.Rule {
	r, listed := w.lookUp(t)
	switch r.Does = "drops"; {
	case t.Verdict == nft.Queue:
		r.Does = "queues"
	case listed.Rejects():
		r.Does = "rejects"
	}
	var names []string
	chains, _ := w.reader.Chains(t.Table.Family)
	for _, c := range chains {
		if c.Table == t.Table {
			names = append(names, c.Name)
		}
	}
	r.Manager = trace.ManagerOf(t.Table.Name, r, names)
	isIPTables := slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, t.Table.Name)
	for _, f := range inet.Families {
		tool := xt.Tool{Flavour: xt.NFT, Family: f}
		if !isIPTables || t.Table.Family != nft.FamilyOf(f) {
			continue
		}
		// It refuses a table of that name which nft has written.
		if text, err := tool.Rule(ctx, t.Table.Name, t.Chain, max(r.Number, 1)); err == nil {
			r.Tool, r.Table = tool.String(), t.Table.Name
			if r.Number > 0 {
				r.Text = string(text)
			}
		}
	}
	return r
}

// legacyStoppers is for a packet that has entered a hook, and not come out.
func (w *witness) legacyStoppers(ctx context.Context, s trace.Sighting) (rules []trace.Rule) {
	f := inet.FamilyOf(s.Packet.To.Addr())
	tool := xt.Tool{Flavour: xt.Legacy, Family: f}
	now, _ := saveLegacy(ctx, f) // the cause is then unknown, and says where to look
	for _, l := range xt.DropsBetween(w.legacy[f], now, strings.ToUpper(string(s.Hook))) {
		r := trace.Rule{Tool: tool.String(), Table: l.Table, Chain: l.Chain, Number: l.Number, Text: string(l.Spec)}
		r.Does = map[string]string{"": "drops", "DROP": "drops", "REJECT": "rejects", "NFQUEUE": "queues"}[l.Spec.Target()]
		var names []string
		for _, other := range now {
			if other.Table == l.Table && other.Spec == "" {
				names = append(names, other.Chain)
			}
		}
		r.Manager = trace.ManagerOf(l.Table, r, names)
		rules = append(rules, r)
	}
	return rules
}

// decisions takes the verdicts from the kernel, and their reasons from the daemon.
func (w *witness) decisions(ctx context.Context, e *entry) (decisions []trace.Decision) {
	for _, chain := range e.judged {
		switch direction := strings.TrimRight(chain, "46"); {
		case direction == spec.Egress.String(), direction == spec.Ingress.String():
			decisions = append(decisions, trace.Decision{Direction: direction, Allowed: true})
		case len(decisions) > 0 && slices.Contains(tables.Causes, tables.Cause(chain)):
			decisions[len(decisions)-1].Allowed = false
		}
	}
	if len(decisions) == 0 {
		return nil
	}
	port := fmt.Sprintf("%d/%s", e.Packet.To.Port(), w.probe.Protocol)
	if w.probe.Protocol == trace.ICMP {
		port = string(trace.ICMP)
	}
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	answer, err := status.Explain(ctx, e.Packet.From.Addr().String(), fmt.Sprintf("[%s]:%s", e.Packet.To.Addr(), port))
	for i := range decisions {
		d, x := &decisions[i], answer.Ingress
		if d.Direction == spec.Egress.String() {
			x = answer.Egress
		}
		switch {
		case err != nil:
			d.Reason = "the daemon does not say why: " + err.Error()
		case x.Allowed != d.Allowed:
			d.Reason = "the policies say otherwise, so a change has not reached this node's rules yet"
		default:
			d.Reason, d.Policy, d.Rule, d.Nearest = x.Reason, x.Policy, x.Rule, x.Nearest
		}
		if !d.Allowed && answer.Audit {
			d.Reason += "; but this node only audits"
		}
	}
	return decisions
}
