// Package membership has the parts that make this node one of the cluster: they
// follow the Nodes, publish this one, and record its Events.
package membership

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

const rbacAdvice = "The daemon needs get, list and watch on nodes, patch on nodes/status, and create and patch on events. " +
	"Apply the shipped RBAC; a kubelet's credentials are not enough"

// Follower keeps the facts about the Nodes current.
type Follower struct {
	loop.OwnsNothing
	Config *config.Config
	// Client is nil with a nodes file.
	Client *kube.Client

	store *cluster.Store
	file  *cluster.File
	wake  func()
	// local is where this node was at the last plan.
	local inet.Pair

	mu      sync.Mutex
	name    string
	unnamed error
}

// Open reads a nodes file, so that a bad one ends the daemon at once.
func (f *Follower) Open(ctx context.Context, facts *plan.Facts) (err error) {
	f.store = cluster.NewStore(func() { f.wake() })
	f.wake = func() {} // the first Apply is still to come
	if f.Client != nil {
		facts.APIServer = APIServer(f.Client)
		return nil
	}
	f.name, err = cluster.OwnName(ctx, nil, f.Config.Node)
	if err != nil {
		return err
	}
	f.file = cluster.NewFile(f.Config.Node.NodesFile, f.store, f.name)
	return f.file.Load(ctx)
}

// APIServer returns the server's address, unless the client has none or knows it by name.
func APIServer(client *kube.Client) (a netip.Addr) {
	if client != nil {
		a, _ = netip.ParseAddr(client.Host())
	}
	return a
}

// Watch follows the file or the API.
func (f *Follower) Watch(ctx context.Context, e loop.Events) error {
	f.wake = e.Wake
	e.Go(func() error {
		if f.file != nil {
			f.file.Follow(ctx)
		} else if name := f.identify(ctx); name != "" {
			cluster.NewAPI(f.Client, f.store, name, f.Config.AnnotationPrefix).Follow(ctx)
		}
		return nil
	})
	return nil
}

// identify finds this node's name, which may take the API. It returns none if
// ctx ended first.
func (f *Follower) identify(ctx context.Context) string {
	for ctx.Err() == nil {
		name, err := cluster.OwnName(ctx, f.Client, f.Config.Node)
		f.mu.Lock()
		f.name, f.unnamed = name, err
		f.mu.Unlock()
		f.wake()
		if err == nil {
			return name
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return ""
}

// Apply hands the store's present view to the plan.
func (f *Follower) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if n := p.Network; n != nil && n.Offer.Local != f.local {
		if f.Client != nil && f.local != (inet.Pair{}) {
			// A connection from the old address would hold up the news for seconds.
			f.Client.Reconnect()
		}
		f.local = n.Offer.Local
	}
	if !audit {
		return o
	}
	// The name comes first, so a view that is synced has one.
	view := f.store.View()
	f.mu.Lock()
	name, unnamed := f.name, f.unnamed
	f.mu.Unlock()
	if unnamed != nil || view.Synced || view.Err != nil {
		o.Found(status.PodCIDR, unnamed, loop.Unready, "Set NODE_NAME or --hostname-override, so that no Pod has to be looked up")
	}
	f.report(view, &o)
	o.Learn = func(facts *plan.Facts) {
		if facts.Name != name {
			slog.Info("starting", "version", version.String(), "node", name, "backend", f.Config.Backend, "firewall", facts.Firewall)
		}
		facts.Name, facts.Nodes, facts.Synced, facts.ListFailed = name, view.Nodes, view.Synced, view.Err != nil
	}
	return o
}

func (f *Follower) report(view cluster.View, o *loop.Outcome) {
	var refusal error
	outage := view.Err
	switch {
	case f.Client == nil:
		o.Found(status.NodeList, view.Err, loop.Degraded, "The last good list stays in force until the file is corrected")
		return
	case view.Refused:
		refusal, outage = view.Err, nil
	case view.Err == nil && !view.Synced:
		return // the first answer is on its way
	}
	o.Found(status.Credentials, refusal, loop.Unready, rbacAdvice)
	o.Found(status.NodeList, outage, loop.UnreadyIf(!view.Synced), "Running pods are not affected, but changes to Nodes are missed. "+
		"Check the API server, or give --kube-api-url if its Service address needs the pod network")
}
