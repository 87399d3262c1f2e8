package feed

import (
	"context"
	"fmt"
	"maps"
	"time"

	"k3snet.io/k3snet/daemon/internal/flows"
	"k3snet.io/k3snet/daemon/internal/status"
)

// drops asks the daemon, which keeps the recent ones anyway.
func drops() source {
	var before status.Status
	var counting bool
	// A kind of drop is known by when it began. Its packets only grow.
	var told map[time.Time]uint64
	return func(ctx context.Context) (b flows.Batch, _ error) {
		now, err := status.Fetch(ctx)
		if err != nil {
			return b, fmt.Errorf("the daemon does not answer: %w", err)
		}
		defer func() { before = *now }()
		b.Guards = map[string]uint64{}
		for kind, packets := range now.Drops {
			if packets > before.Drops[kind] {
				b.Guards[kind] = packets - before.Drops[kind]
			}
		}
		// Explaining drops may cost the daemon questions to the API. Its log may lag behind the counters.
		counted := counting
		counting = now.Policy != nil && (before.Policy == nil || !maps.Equal(now.Policy.Drops, before.Policy.Drops))
		if !counting && !counted {
			return b, nil
		}
		logged, err := status.FetchDrops(ctx)
		counts := map[time.Time]uint64{}
		for _, d := range logged.Drops {
			began := d.First.UTC()
			if counts[began] = d.Packets; d.Packets > told[began] {
				b.Drops = append(b.Drops, flows.Drop{Last: d.Last, Packets: d.Packets - told[began], Denial: flows.Denial{
					From: d.From.Address, To: d.To.Address, FromPod: d.From.Pod, ToPod: d.To.Pod,
					Port: d.Port, Cause: d.Cause, Reason: d.Reason, Audit: logged.Audit,
				}})
			}
		}
		told = counts
		return b, err
	}
}
