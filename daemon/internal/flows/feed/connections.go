package feed

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"k3snet.io/k3snet/daemon/internal/flows"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/pods"
)

// mostFlows bounds the memory, which the daemon's container is charged with.
const mostFlows = 5000

// tally counts the connections of the node's pods.
type tally struct {
	podCIDRs []netip.Prefix

	mu    sync.Mutex
	index map[flows.Ends]int
	batch flows.Batch
}

func connections(ctx context.Context, q flows.Query) (source, error) {
	settings, err := pods.ReadSettings()
	if err != nil {
		return nil, fmt.Errorf("k3snet has not set this node up: %w", err)
	}
	old, recent := newTally(settings.PodCIDRs), newTally(settings.PodCIDRs)
	failed := make(chan error, 1)
	if q.Follow {
		follower, err := conntrack.Follow()
		if err != nil {
			return nil, err
		}
		// A connection is announced at its first packet, when it is too early to miss an answer.
		see := func(f conntrack.Flow) { f.Answered = true; recent.add(f) }
		go func() { failed <- follower.Run(ctx, see, recent.lose) }()
	}
	return func(context.Context) (flows.Batch, error) {
		select {
		case err := <-failed:
			return flows.Batch{}, err
		default:
		}
		if old == nil {
			return recent.take(), nil
		}
		defer func() { old = nil }()
		err := old.read(q.Addresses)
		return old.take(), err
	}, nil
}

func newTally(podCIDRs []netip.Prefix) *tally {
	return &tally{podCIDRs: podCIDRs, index: map[flows.Ends]int{}}
}

// read adds what conntrack has.
func (t *tally) read(only []netip.Addr) error {
	wanted := map[netip.Addr]bool{}
	for _, a := range only {
		wanted[a] = true
	}
	var conn nft.Conn
	defer conn.Close()
	return conntrack.Each(&conn, func(f conntrack.Flow) {
		if len(only) == 0 || wanted[f.Original.Source.Addr()] || wanted[f.Reply.Source.Addr()] {
			t.add(f)
		}
	})
}

// isPod leaves out the start of a range, which is the node's.
func (t *tally) isPod(a netip.Addr) bool {
	return slices.ContainsFunc(t.podCIDRs, func(r netip.Prefix) bool { return r.Contains(a) && r.Addr().Next().Less(a) })
}

func (t *tally) add(f conntrack.Flow) {
	ends := flows.Ends{Protocol: f.Protocol, Client: f.Original.Source.Addr(), Target: f.Original.Destination, Server: f.Reply.Source}
	if !t.isPod(ends.Client) && !t.isPod(ends.Server.Addr()) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i, known := t.index[ends]
	if !known {
		if i = len(t.batch.Flows); i == mostFlows {
			t.batch.Omitted++
			return
		}
		t.index[ends], t.batch.Flows = i, append(t.batch.Flows, flows.Flow{Ends: ends})
	}
	if t.batch.Flows[i].Connections++; !f.Answered {
		t.batch.Flows[i].Unanswered++
	}
}

func (t *tally) lose() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.batch.Lost = true
}

func (t *tally) take() (b flows.Batch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b, t.batch = t.batch, b
	clear(t.index)
	return b
}
