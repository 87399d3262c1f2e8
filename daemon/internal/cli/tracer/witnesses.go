package tracer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/trace"
)

// patience is how long a node may take over an order, beside the wait for the packet's answer.
const patience = 15 * time.Second

// witnesses are those of one trace.
type witnesses struct {
	cluster *remote.Cluster
	byNode  map[string]*remote.Dialogue
	failed  map[string]error
}

func newWitnesses(c *remote.Cluster) *witnesses {
	return &witnesses{c, map[string]*remote.Dialogue{}, map[string]error{}}
}

// add starts a node's witness, unless it has been started before.
func (ws *witnesses) add(ctx context.Context, node string) (added bool) {
	if ws.byNode[node] != nil || ws.failed[node] != nil {
		return false
	}
	ws.byNode[node] = ws.cluster.Open(ctx, node, trace.Command)
	return true
}

func (ws *witnesses) close() {
	var all sync.WaitGroup
	for _, w := range ws.byNode {
		all.Go(w.Close)
	}
	all.Wait()
}

// observe has the scene's probe watched and sent. Only the sender's failure is an error.
func (ws *witnesses) observe(s *trace.Scene) error {
	nodes := slices.Collect(maps.Keys(ws.byNode))
	ws.ask(trace.Request{Do: trace.Watch, Probe: s.Probe}, patience, nodes...)
	s.Sent = ws.ask(trace.Request{Do: trace.Send}, patience+s.Probe.Wait, s.Sender)[s.Sender].Sent
	reports := ws.ask(trace.Request{Do: trace.Report}, patience, nodes...)
	if err := ws.failed[s.Sender]; err != nil {
		return fmt.Errorf("node %s: %w", s.Sender, err)
	}
	s.Watched, s.Visits = slices.Sorted(maps.Keys(reports)), nil
	for _, node := range s.Watched {
		for _, v := range reports[node].Visits {
			v.Node = node
			s.Visits = append(s.Visits, v)
		}
	}
	return nil
}

// ask gives up each witness that fails.
func (ws *witnesses) ask(r trace.Request, limit time.Duration, nodes ...string) map[string]trace.Response {
	type result struct {
		trace.Response
		err error
	}
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return ws.byNode[node] == nil })
	results := remote.Each(nodes, func(node string) (got result) {
		got.err = ws.byNode[node].Ask(r, &got.Response, limit)
		return got
	})
	responses := map[string]trace.Response{}
	for i, node := range nodes {
		if results[i].err == nil {
			responses[node] = results[i].Response
			continue
		}
		ws.byNode[node].Close()
		delete(ws.byNode, node)
		ws.failed[node] = results[i].err
	}
	return responses
}
