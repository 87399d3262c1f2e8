package witness

import (
	"strings"

	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
)

// mostEntries bounds the log of a packet that loops, or of a server that floods.
const mostEntries = 500

// log keeps the verdicts on our packets, among all that are traced.
type log struct {
	table   string
	entries []*entry
	latest  map[uint32]*entry
	// pinged is set if the pod has answered its gateway, and split if it has sent the probe in fragments.
	pinged, split bool
	// settled is set if there is nothing more to wait for.
	settled bool
}

// An entry is a lookout's sighting, and the verdicts that followed it.
type entry struct {
	trace.Sighting
	in, out int
	// stop has dropped the packet. accept is the last rule that accepted it, as one that translates does.
	stop, accept *nft.Traced
	// judged has the chains of network policy that the packet entered.
	judged []string
}

func newLog(table string) *log { return &log{table: table, latest: map[uint32]*entry{}} }

func (l *log) note(t nft.Traced) {
	e := l.latest[t.Packet]
	switch {
	case t.Table.Name == l.table:
		l.sight(t)
	case e == nil, strings.HasPrefix(t.Table.Name, layout.DedupeTable): // which drops only copies
	case t.Verdict == nft.Drop, t.Verdict == nft.Queue:
		e.stop, l.settled = &t, l.settled || t.Verdict == nft.Drop
	case t.Table.Name == layout.PolicyTable && t.Verdict.Chain != "":
		e.judged = append(e.judged, t.Verdict.Chain)
	case t.Verdict == nft.Accept && t.Handle != 0:
		e.accept = &t
	}
}

func (l *log) sight(t nft.Traced) {
	saw, wrapped := strings.CutSuffix(t.Verdict.Chain, inVXLAN)
	l.pinged, l.split = l.pinged || saw == sawPing, l.split || saw == sawFragment
	if saw != sawProbe && saw != sawReply || len(l.entries) == mostEntries {
		return
	}
	if before := l.latest[t.Packet]; before != nil && before.stop != nil && before.stop.Verdict == nft.Queue {
		before.stop = nil // the program has let it pass
	}
	e := &entry{in: t.In, out: t.Out}
	e.Sighting = trace.Sighting{Place: lookouts[t.Chain].place, Reply: saw == sawReply, Packet: parse(t.Network, t.Transport)}
	e.Wrapped = wrapped
	l.entries, l.latest[t.Packet] = append(l.entries, e), e
	l.settled = l.settled || e.Reply && !wrapped && e.End && (e.Hook == trace.ToPod || e.Hook == trace.Input)
}
