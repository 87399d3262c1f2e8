package source

import (
	"context"
	"maps"
	"slices"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// peers are the Pods that have addresses, from a wide watch of all namespaces and from narrow ones of one each.
//
// Two watches of a namespace are never quite in step. So only one leads, and has its changes handed on: the one that was
// listed first. It gives way at a moment when both agree, and so no pod goes and comes back.
type peers struct {
	wide    *podTable
	narrow  map[string]*podTable
	changes map[key]spec.PodChange
}

// podsByName are those of one namespace.
type podsByName = map[string]*spec.Pod

// A podTable holds the Pods of one watch.
type podTable struct {
	feed
	pods map[string]podsByName
	// leading is for a narrow watch. The wide one leads wherever no narrow one does.
	leading bool
}

func (s *Source) watchPods(ctx context.Context, namespace string) *podTable {
	t := &podTable{feed: feed{source: s, kind: "Pods"}, pods: map[string]podsByName{}}
	t.start(ctx, watch.New(s.client, pods(namespace, hasAddress), s.identities.decodePeer, t).Follow)
	return t
}

const hasAddress = "status.podIP!="

func (s *Source) adjustPeers(ctx context.Context, r *round) {
	p, want := &s.peers, s.want
	if want.AllPods {
		want.PodsOf = nil
		if p.wide == nil {
			p.wide = s.watchPods(ctx, "")
		}
	}
	for _, namespace := range want.PodsOf {
		if p.narrow[namespace] == nil {
			p.narrow[namespace] = s.watchPods(ctx, namespace)
		}
	}
	for namespace, t := range p.narrow {
		_, wanted := slices.BinarySearch(want.PodsOf, namespace)
		if r.due(&t.feed, wanted) && (!want.AllPods || p.mayLeave(t, p.wide, namespace)) {
			p.handOver(t, p.wide, namespace)
			r.stop(&t.feed)
			delete(p.narrow, namespace)
		}
	}
	needed := func(namespace string) bool { return !p.mayLeave(p.wide, p.narrow[namespace], namespace) }
	if p.wide != nil && r.due(&p.wide.feed, want.AllPods) && !slices.ContainsFunc(want.PodsOf, needed) {
		for namespace := range p.wide.pods {
			if p.narrow[namespace] == nil {
				p.handOver(p.wide, nil, namespace)
			}
		}
		for namespace, t := range p.narrow {
			p.handOver(p.wide, t, namespace)
			t.leading = t.listed
		}
		r.stop(&p.wide.feed)
		p.wide = nil
	}
}

func (p *peers) leads(t *podTable, namespace string) bool {
	if t != p.wide {
		return t.leading
	}
	narrow := p.narrow[namespace]
	return t.listed && (narrow == nil || !narrow.leading)
}

// mayLeave reports whether next can take a namespace over from t with no loss.
func (p *peers) mayLeave(t, next *podTable, namespace string) bool {
	if !p.leads(t, namespace) {
		return true
	}
	// A watch that fails while the other works would never agree again.
	overtaken := t.err != nil && next.err == nil
	return next.listed && (overtaken || maps.EqualFunc(t.pods[namespace], next.pods[namespace], samePod))
}

// handOver notes what changes when next, which may be nil, leads in place of t. Pods that both have alike keep t's pointer.
func (p *peers) handOver(t, next *podTable, namespace string) {
	if !p.leads(t, namespace) {
		return
	}
	var theirs podsByName
	if next != nil {
		theirs = next.pods[namespace]
	}
	ours := t.pods[namespace]
	for name, pod := range theirs {
		if samePod(ours[name], pod) {
			theirs[ours[name].Name] = ours[name]
		} else {
			p.note(key{namespace, name}, ours[name], pod)
		}
	}
	for name, pod := range ours {
		if theirs[name] == nil {
			p.note(key{namespace, name}, pod, nil)
		}
	}
}

func samePod(a, b *spec.Pod) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Identity == b.Identity && a.Created == b.Created && slices.Equal(a.Addrs, b.Addrs)
}

// note folds a change into those that wait to be taken.
func (p *peers) note(k key, was, is *spec.Pod) {
	if earlier, found := p.changes[k]; found {
		was = earlier.Old
	}
	if was == is {
		delete(p.changes, k)
		return
	}
	if p.changes == nil {
		p.changes = map[key]spec.PodChange{}
	}
	p.changes[k] = spec.PodChange{Old: was, New: is}
}

func (p *peers) takeChanges() []spec.PodChange {
	changes := slices.AppendSeq(slices.Grow([]spec.PodChange(nil), len(p.changes)), maps.Values(p.changes))
	p.changes = nil // A map never shrinks.
	return changes
}

func (t *podTable) Replace(list []entry[*spec.Pod]) {
	present := make(map[key]bool, len(list))
	for _, e := range list {
		present[e.key] = true
	}
	t.update(func() bool {
		if wide := t.source.peers.wide; !t.listed {
			t.leading = wide == nil || !wide.listed
		}
		news := t.setState(true, nil)
		for _, e := range list {
			news = t.set(e.key, e.value) || news
		}
		for namespace, pods := range t.pods {
			for name := range pods {
				if k := (key{namespace, name}); !present[k] {
					news = t.set(k, nil) || news
				}
			}
		}
		return news
	})
}

func (t *podTable) Put(e entry[*spec.Pod]) { t.update(func() bool { return t.set(e.key, e.value) }) }

func (t *podTable) Remove(namespace, name string) { t.Put(entry[*spec.Pod]{key: key{namespace, name}}) }

// set stores a Pod, or with nil removes it. It reports whether there is a change to take.
func (t *podTable) set(k key, pod *spec.Pod) bool {
	pods := t.pods[k.namespace]
	old := pods[k.name]
	switch {
	case samePod(old, pod):
		return false
	case pod == nil && len(pods) == 1:
		delete(t.pods, k.namespace)
	case pod == nil:
		delete(pods, k.name)
	case pods == nil:
		t.pods[k.namespace] = podsByName{k.name: pod}
	default:
		pods[k.name] = pod
	}
	p := &t.source.peers
	leads := p.leads(t, k.namespace)
	if leads {
		p.note(k, old, pod)
	}
	return leads
}
