// Package source reads policies, and the objects that they select, from the API into the types of package spec.
package source

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Source follows the policies, and what the wanted Scope names. It is safe for concurrent use.
type Source struct {
	client     *kube.Client
	node       string
	wake       func()
	identities identities
	// linger is how long a watch is kept once it is not wanted. Policies come and go, and lists are dear.
	linger  time.Duration
	rescope chan struct{}
	running sync.WaitGroup

	mu   sync.Mutex
	want spec.Scope
	// The tables of what is not watched are nil.
	namespaced, clusterWide *table[*spec.Policy]
	namespaces              *table[spec.Labels]
	nodes                   *table[spec.Node]
	local                   *table[*spec.LocalPod]
	peers                   peers
	// taken is the last Update, less its Pods. Its Listed, Have and Err are out of date if restate is set.
	taken   spec.Update
	restate bool
}

// New returns a Source with the zero Scope. wake is called when there is something to Take, and must not block.
func New(client *kube.Client, nodeName string, wake func()) *Source {
	s := &Source{client: client, node: nodeName, wake: wake, linger: time.Minute, rescope: make(chan struct{}, 1)}
	s.namespaced, s.clusterWide = newTable[*spec.Policy](s, networkPolicies.Kind), newTable[*spec.Policy](s, clusterKind)
	s.peers.narrow = map[string]*podTable{}
	return s
}

// Run watches until ctx ends.
func (s *Source) Run(ctx context.Context) {
	defer s.running.Wait()
	s.running.Go(func() { watch.New(s.client, networkPolicies, decodeNetworkPolicy, s.namespaced).Follow(ctx) })
	s.running.Go(func() { s.followClusterPolicies(ctx) })
	for ctx.Err() == nil {
		var again <-chan time.Time
		if s.fit(ctx) {
			again = time.After(s.linger / 20)
		}
		select {
		case <-ctx.Done():
		case <-s.rescope:
		case <-again:
		}
	}
}

// Want starts and stops watches. Those that are no longer wanted go on for a while, unless the Scope is zero.
func (s *Source) Want(scope spec.Scope) {
	scope.PodsOf = slices.Sorted(slices.Values(scope.PodsOf))
	s.mu.Lock()
	defer s.mu.Unlock()
	if reflect.DeepEqual(scope, s.want) {
		return
	}
	s.want = scope
	select {
	case s.rescope <- struct{}{}:
	default:
	}
}

// fit starts and stops watches for the wanted Scope, and reports whether some are still to be stopped.
func (s *Source) fit(ctx context.Context) (waiting bool) {
	r := round{linger: s.linger}
	s.update(func() bool {
		if (spec.Scope{}).Covers(s.want) {
			r.linger = 0
		}
		s.adjust(ctx, &r)
		s.restate = s.restate || r.stopped
		return r.stopped
	})
	return r.waiting
}

func (s *Source) adjust(ctx context.Context, r *round) {
	const namespacesPath = "/api/v1/namespaces"
	namespaces := watch.Resource{Kind: "Namespaces", Path: namespacesPath, Sample: watch.Named(namespacesPath, "default"), Latest: true}
	// From a cache that lags, a restart would bring old labels back into force.
	local := podsOn(s.node)
	local.Latest = true
	nodes := watch.Resource{Kind: "Nodes", Path: kube.NodesPath, Sample: watch.Named(kube.NodesPath, s.node)}
	if keep(ctx, s, r, &s.namespaces, s.want.Local, namespaces, decodeNamespace) {
		s.taken.Namespaces = nil
	}
	if keep(ctx, s, r, &s.local, s.want.Local, local, s.identities.decodeLocal) {
		s.taken.Local = nil
	}
	if keep(ctx, s, r, &s.nodes, s.want.Nodes, nodes, decodeNode) {
		s.taken.Nodes = nil
	}
	s.adjustPeers(ctx, r)
}

// pods selects those that have not finished, in a namespace or with none in all. The host's network is left to the
// decoder, since servers before 1.28 cannot select by it.
func pods(namespace, selector string) watch.Resource {
	r := watch.Resource{
		Kind: "Pods", Path: "/api/v1/pods", Fields: selector + ",status.phase!=Succeeded,status.phase!=Failed",
		Sample: watch.Named(kube.Path(cmp.Or(namespace, "default"), "pods"), "k3snet"),
	}
	if namespace != "" {
		r.Path = kube.Path(namespace, "pods")
	}
	return r
}

func podsOn(node string) watch.Resource { return pods("", "spec.nodeName="+fields.EscapeValue(node)) }

// update runs change under the lock. change reports whether there is something new to take.
func (s *Source) update(change func() bool) {
	s.mu.Lock()
	news := change()
	s.mu.Unlock()
	if news {
		s.wake()
	}
}

// Take returns the cluster as it is now known, with the Pods of Update.Have that have changed since the last call.
func (s *Source) Take() spec.Update {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := &s.taken
	if one, other := s.namespaced.takeChange(), s.clusterWide.takeChange(); one || other {
		u.Policies = slices.Concat(s.clusterWide.sorted(), s.namespaced.sorted())
		slices.SortStableFunc(u.Policies, func(a, b *spec.Policy) int {
			return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority))
		})
	}
	if s.namespaces.takeChange() {
		u.Namespaces = make(map[string]spec.Labels, len(s.namespaces.values))
		for key, labels := range s.namespaces.values {
			u.Namespaces[key.name] = labels
		}
	}
	if s.nodes.takeChange() {
		u.Nodes = s.nodes.sorted()
	}
	if s.local.takeChange() {
		u.Local = s.local.sorted()
	}
	if s.restate {
		s.restate = false
		s.state(u)
	}
	update := *u
	update.Pods = s.peers.takeChanges()
	return update
}

// state fills in Listed, Have and Err.
func (s *Source) state(u *spec.Update) {
	u.Err = nil
	listed := func(f *feed) bool {
		if f == nil {
			return false
		}
		// An outage fails all watches alike, so one error will do. A lack of rights is the one that will not pass.
		if f.err != nil && (u.Err == nil || kube.Refused(f.err) && !kube.Refused(u.Err)) {
			u.Err = fmt.Errorf("%s: %w", f.kind, f.err)
		}
		return f.listed
	}
	namespaced, clusterWide := listed(s.namespaced.state()), listed(s.clusterWide.state())
	namespaces, local := listed(s.namespaces.state()), listed(s.local.state())
	have := spec.Scope{Local: namespaces && local, Nodes: listed(s.nodes.state())}
	have.AllPods = s.peers.wide != nil && listed(&s.peers.wide.feed)
	for _, namespace := range slices.Sorted(maps.Keys(s.peers.narrow)) {
		if listed(&s.peers.narrow[namespace].feed) && !have.AllPods {
			have.PodsOf = append(have.PodsOf, namespace)
		}
	}
	if slices.Equal(have.PodsOf, u.Have.PodsOf) {
		have.PodsOf = u.Have.PodsOf
	}
	u.Listed, u.Have = namespaced && clusterWide, have
}
