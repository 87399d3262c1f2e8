// Package feed is a node's share of the command flows. It runs in a process of its own, so the daemon pays nothing for it.
package feed

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"k3snet.io/k3snet/daemon/internal/flows"
)

// A source returns all that it knows at first, and then what is new.
type source func(context.Context) (flows.Batch, error)

const interval = time.Second

// Serve answers one query.
func Serve(ctx context.Context, in io.Reader, out io.Writer) error {
	var q flows.Query
	if err := json.NewDecoder(in).Decode(&q); err != nil {
		return fmt.Errorf("reading the query: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	next := drops()
	if !q.Drops {
		var err error
		if next, err = connections(ctx, q); err != nil {
			return err
		}
	}
	ended := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, in)
		close(ended)
	}()
	for first := true; ; first = false {
		b, err := next(ctx)
		if news := len(b.Flows)+len(b.Drops)+len(b.Guards) > 0 || b.Lost; err == nil && (first || news) {
			err = json.NewEncoder(out).Encode(b)
		}
		if err != nil || !q.Follow {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ended:
			return nil
		case <-time.After(interval):
		}
	}
}
