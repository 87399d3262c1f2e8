// Package flowlist gathers the nodes' flows or drops, and gives their ends names.
package flowlist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/whois"
	"k3snet.io/k3snet/daemon/internal/flows"
)

const (
	// mostFollowed bounds the sessions that the API server has to keep open.
	mostFollowed = 200
	// patience is how long a node may take over its first answer.
	patience = time.Minute
	// namesLast is how long the names of pods and Services are trusted, while following.
	namesLast = 30 * time.Second
)

// Options say what to show. Without a Namespace it is all.
type Options struct {
	Namespace, Pod string
	Drops, Follow  bool
}

func (o Options) selects(p whois.Party) bool {
	return o.Namespace == "" || p.Namespace == o.Namespace && (o.Pod == "" || p.Kind == whois.IsPod && p.Name == o.Pod)
}

type lister struct {
	Options
	cluster *remote.Cluster
	names   *whois.Directory
	named   time.Time
	// asked has the nodes that answer.
	asked map[string]bool
}

// news is a node's batch, or its failure.
type news struct {
	node  string
	batch flows.Batch
	err   error
}

// Run shows one page, and to follow a further one whenever a node has news, until ctx ends.
func Run(ctx context.Context, c *remote.Cluster, o Options, show func(Page) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l := &lister{Options: o, cluster: c, names: whois.New(c.API), asked: map[string]bool{}}
	query, err := l.prepare(ctx)
	if err != nil {
		return err
	}
	nodes, later := slices.Sorted(maps.Keys(l.asked)), make(chan news)
	first := remote.Each(nodes, func(node string) news { return l.ask(ctx, node, query, later) })
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err := show(l.page(first...)); err != nil || !o.Follow {
		return err
	}
	for len(l.asked) > 0 {
		select {
		case <-ctx.Done():
			return nil
		case n := <-later:
			// An API server that is away leaves new addresses without a name.
			_ = l.refresh(ctx, n.batch)
			page := l.page(n)
			if page.later = true; ctx.Err() != nil || page.empty() && page.Notes == nil {
				continue
			}
			if err := show(page); err != nil {
				return err
			}
		}
	}
	return errors.New("no node is left to follow")
}

// prepare reads the names, and finds the nodes to ask.
func (l *lister) prepare(ctx context.Context) (q flows.Query, _ error) {
	pods, err := l.names.LoadPods(ctx, "")
	if err != nil {
		return q, err
	}
	if err := cmp.Or(l.names.LoadServices(ctx), l.names.LoadNodes(ctx)); err != nil {
		return q, err
	}
	l.named, q = time.Now(), flows.Query{Drops: l.Drops, Follow: l.Follow}
	for _, pod := range pods {
		if addrs := pod.Addresses(); l.Namespace != "" && len(addrs) > 0 && l.selects(pod.Party(netip.Addr{})) {
			l.asked[pod.Spec.NodeName], q.Addresses = true, append(q.Addresses, addrs...)
		}
	}
	if len(l.asked) == 0 && l.Namespace != "" {
		return q, fmt.Errorf("the namespace %s has no %s that runs on the pod network; -n picks another, and -A all",
			l.Namespace, strings.TrimSpace("pod "+l.Pod))
	}
	if l.Namespace == "" || l.Drops {
		daemons, err := l.cluster.Pods(ctx)
		if err != nil {
			return q, err
		}
		// A packet is dropped at either end, so any node may have a drop of these pods'.
		if l.Namespace == "" || !l.Follow || len(daemons) <= mostFollowed {
			for node := range daemons {
				l.asked[node] = true
			}
		}
	}
	switch {
	case len(l.asked) == 0:
		return q, fmt.Errorf("the namespace %s has no pod of k3snet", l.cluster.Namespace)
	case l.Follow && len(l.asked) > mostFollowed:
		return q, fmt.Errorf("%d nodes are too many to follow; name a namespace or a pod that is on at most %d", len(l.asked), mostFollowed)
	}
	return q, nil
}

// ask returns a node's first batch. To follow, it sends the rest to later.
func (l *lister) ask(ctx context.Context, node string, q flows.Query, later chan<- news) news {
	feed, first := l.cluster.Open(ctx, node, flows.Command), news{node: node}
	if first.err = feed.Ask(q, &first.batch, patience); first.err != nil || !q.Follow {
		feed.Close()
		return first
	}
	go func() {
		for n := first; n.err == nil && ctx.Err() == nil; {
			n = news{node: node}
			n.err = feed.Receive(&n.batch)
			select {
			case later <- n:
			case <-ctx.Done():
			}
		}
	}()
	return first
}

// refresh asks for the pods of each node that has an address without a name, and now and then for all names.
func (l *lister) refresh(ctx context.Context, b flows.Batch) error {
	if time.Since(l.named) > namesLast {
		l.named = time.Now()
		_, err := l.names.LoadPods(ctx, "")
		return cmp.Or(err, l.names.LoadServices(ctx))
	}
	nodes := map[string]bool{}
	for _, f := range b.Flows {
		for _, p := range []whois.Party{l.names.At(f.Client), l.names.At(f.Server.Addr())} {
			if p.Kind == "" && p.Node != "" {
				nodes[p.Node] = true
			}
		}
	}
	for node := range nodes {
		if _, err := l.names.LoadPods(ctx, "spec.nodeName="+node); err != nil {
			return err
		}
	}
	return nil
}
