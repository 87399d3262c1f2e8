package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// A rig is a Source whose watches end at once, so that the test can play them.
type rig struct {
	*Source
	t     *testing.T
	wakes int
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t}
	r.Source = New(nil, "n1", func() { r.wakes++ })
	return r
}

func (r *rig) scope(want spec.Scope) {
	ended, cancel := context.WithCancel(r.t.Context())
	cancel()
	r.Want(want)
	r.fit(ended)
}

// A lagging watch has been told of the first seen events.
type lagging struct {
	table     *podTable
	namespace string
	seen      int
}

type podEvent struct {
	key
	created int64 // 0 for the Pod's end
}

var identityOf = map[string]*spec.Identity{"a": {Namespace: "a"}, "b": {Namespace: "b"}, "c": {Namespace: "c"}}

func (e podEvent) entry() entry[*spec.Pod] {
	if e.created == 0 {
		return entry[*spec.Pod]{key: e.key}
	}
	return entry[*spec.Pod]{key: e.key, value: &spec.Pod{Identity: identityOf[e.namespace], Name: e.name, Created: e.created}}
}

func replay(events []podEvent, keep func(namespace string) bool) map[key]int64 {
	pods := map[key]int64{}
	for _, e := range events {
		if delete(pods, e.key); e.created != 0 && keep(e.namespace) {
			pods[e.key] = e.created
		}
	}
	return pods
}

// advance goes on to the event before to, by a list or one by one.
func (l *lagging) advance(events []podEvent, to int, list bool) {
	ours := func(namespace string) bool { return l.namespace == "" || l.namespace == namespace }
	if list || !l.table.listed {
		var all []entry[*spec.Pod]
		for k, created := range replay(events[:to], ours) {
			all = append(all, podEvent{k, created}.entry())
		}
		l.table.Replace(all)
		l.seen = to
	}
	for ; l.seen < to; l.seen++ {
		if e := events[l.seen]; ours(e.namespace) {
			l.table.Put(e.entry())
		}
	}
}

func TestNoPodBlinksAsTheScopeChanges(t *testing.T) {
	for seed := range uint64(60) {
		random, s := rand.New(rand.NewPCG(seed, 1)), newRig(t)
		var events []podEvent
		var want spec.Scope
		watches, held := map[*podTable]*lagging{}, map[key]*spec.Pod{}
		running := func() (all []*lagging) {
			tables := maps.Clone(s.peers.narrow)
			tables[""] = s.peers.wide
			for _, namespace := range slices.Sorted(maps.Keys(tables)) {
				if table := tables[namespace]; table != nil {
					if watches[table] == nil {
						watches[table] = &lagging{table: table, namespace: namespace}
					}
					all = append(all, watches[table])
				}
			}
			return all
		}
		in := func(scope spec.Scope, namespace string) bool {
			return scope.Covers(spec.Scope{PodsOf: []string{namespace}})
		}
		// take checks that a wanted Pod goes only if it has ended.
		var have spec.Scope
		take := func() {
			u, living := s.Take(), replay(events, func(string) bool { return true })
			for _, c := range u.Pods {
				k := key{cmp.Or(c.Old, c.New).Namespace, cmp.Or(c.Old, c.New).Name}
				if held[k] != c.Old || c.New == nil && in(want, k.namespace) && living[k] != 0 {
					t.Fatalf("seed %d: %v is %v, and changes from %v to %v", seed, k, held[k], c.Old, c.New)
				}
				held[k] = c.New
			}
			for namespace := range identityOf {
				if in(want, namespace) && in(have, namespace) && !in(u.Have, namespace) {
					t.Fatalf("seed %d: Have went from %v to %v, and %v is wanted", seed, have, u.Have, want)
				}
			}
			if s.wakes == 0 && (len(u.Pods) > 0 || fmt.Sprint(have) != fmt.Sprint(u.Have)) {
				t.Fatalf("seed %d: no wake for %+v", seed, u)
			}
			have, s.wakes = u.Have, 0
		}
		for step := range 300 {
			switch all := running(); pick(random, "pod", "pod", "watch", "watch", "watch", "scope", "time") {
			case "pod":
				e := podEvent{key{pick(random, "a", "b", "c"), fmt.Sprint(step)}, 1}
				if len(events) > 0 && random.IntN(2) == 0 {
					old := pick(random, events...)
					if replay(events, func(string) bool { return true })[old.key] != 0 {
						e = podEvent{old.key, pick(random, 0, int64(step))}
					}
				}
				events = append(events, e)
			case "watch":
				if len(all) > 0 {
					l := pick(random, all...)
					l.advance(events, max(l.seen, len(events)-random.IntN(4)), random.IntN(8) == 0)
				}
			case "scope":
				want.AllPods = random.IntN(3) == 0
				want.PodsOf = pick(random, nil, []string{"a"}, []string{"a", "b"}, []string{"b", "c"})
				s.linger = time.Hour
				s.scope(want)
			case "time":
				s.linger = 0
				s.scope(want)
			}
			take()
		}
		for _, l := range running() {
			l.advance(events, len(events), false)
		}
		s.linger = 0
		s.scope(want)
		take()
		got := map[key]int64{}
		for k, pod := range held {
			if pod != nil {
				got[k] = pod.Created
			}
		}
		all := replay(events, func(namespace string) bool { return in(want, namespace) })
		if !maps.Equal(got, all) || !have.Covers(want) || !want.Covers(have) {
			t.Fatalf("seed %d: with %v wanted and %v had, got %v, want %v", seed, want, have, got, all)
		}
	}
}

func TestWatchesLingerButForTheZeroScope(t *testing.T) {
	s := newRig(t)
	wide := spec.Scope{Local: true, Nodes: true, AllPods: true}
	s.scope(wide)
	s.namespaces.Replace([]entry[spec.Labels]{{key: key{name: "a"}}})
	s.nodes.Replace([]entry[spec.Node]{{key: key{name: "n1"}}})
	s.peers.wide.Replace([]entry[*spec.Pod]{podEvent{key{"a", "p"}, 1}.entry()})
	if u := s.Take(); u.Have.Local || !u.Have.Nodes || len(u.Pods) != 1 {
		t.Errorf("before the local Pods are listed: %+v", u)
	}
	local := s.local
	local.Replace([]entry[*spec.LocalPod]{{key: key{"a", "p"}}})
	s.scope(spec.Scope{Local: true})
	if u := s.Take(); !u.Have.Covers(wide) || len(u.Pods) != 0 || len(u.Nodes) != 1 || len(u.Local) != 1 {
		t.Errorf("with less wanted: %+v", u)
	}
	s.scope(spec.Scope{PodsOf: []string{}})
	local.Put(entry[*spec.LocalPod]{key: key{"a", "late"}})
	if u := s.Take(); !(spec.Scope{}).Covers(u.Have) || len(u.Pods) != 1 || u.Nodes != nil || u.Local != nil || u.Namespaces != nil {
		t.Errorf("with nothing wanted: %+v", u)
	}
}

func TestOnlyUsedFieldsWake(t *testing.T) {
	s := newRig(t)
	policy := func(name, version, types string) entry[*spec.Policy] {
		return must(decodeNetworkPolicy(fmt.Appendf(nil, `{"metadata": {"namespace": "a", "name": %q, "resourceVersion": %q},
			"spec": {"podSelector": {"matchLabels": {"a": "1", "b": "2", "c": "3"}}, "policyTypes": [%q]}}`, name, version, types)))
	}
	cluster := func(name, tier string, priority int) entry[*spec.Policy] {
		return must(decodeClusterPolicy(fmt.Appendf(nil, `{"metadata": {"name": %q},
			"spec": {"tier": %q, "priority": %d, "subject": {"namespaces": {}}}}`, name, tier, priority)))
	}
	s.namespaced.Replace([]entry[*spec.Policy]{policy("y", "1", "Ingress"), policy("x", "1", "Ingress")})
	if s.Take().Listed {
		t.Error("one kind counts as both")
	}
	s.clusterWide.Replace([]entry[*spec.Policy]{
		cluster("a", "Baseline", 0), cluster("b", "Admin", 9), cluster("d", "Admin", 2), cluster("c", "Admin", 2),
	})
	first, order := s.Take(), ""
	for _, p := range first.Policies {
		order += p.Name
	}
	if order != "cdbxya" || !first.Listed {
		t.Errorf("the order is %s, and Listed is %t", order, first.Listed)
	}

	s.wakes = 0
	s.namespaced.Put(policy("x", "2", "Ingress"))
	s.namespaced.Replace([]entry[*spec.Policy]{policy("x", "3", "Ingress"), policy("y", "3", "Ingress")})
	s.namespaced.SetErr(nil, false)
	if u := s.Take(); s.wakes != 0 || &u.Policies[0] != &first.Policies[0] {
		t.Errorf("nothing has changed, but there were %d wakes, or there is a new list", s.wakes)
	}
	s.namespaced.Replace([]entry[*spec.Policy]{policy("x", "3", "Ingress"), policy("y", "4", "Egress")})
	if u := s.Take(); s.wakes != 1 || u.Policies[3] != first.Policies[3] || u.Policies[4] == first.Policies[4] {
		t.Errorf("y alone has changed, with %d wakes: %v became %v", s.wakes, first.Policies, u.Policies)
	}
	s.namespaced.SetErr(errors.New("no route"), false)
	s.clusterWide.SetErr(&kube.Error{Code: http.StatusForbidden}, true)
	if u := s.Take(); !u.Listed || len(u.Policies) != 6 || !kube.Refused(u.Err) {
		t.Errorf("while the watches fail: %+v", u)
	}
}

func TestAProxyThatFindsNothingRemovesNoPolicy(t *testing.T) {
	var lost atomic.Bool
	var checks atomic.Int32
	gone := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case lost.Load():
			if r.URL.RequestURI() == networkPolicies.Sample {
				checks.Add(1)
			}
			http.NotFound(w, r)
		case strings.Contains(r.URL.Path, "v1beta1"):
			http.NotFound(w, r)
		case r.URL.Query().Has("watch"):
			select {
			case <-gone:
			case <-r.Context().Done():
			}
		default:
			_, _ = fmt.Fprint(w, `{"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "p"}}]}`)
		}
	}))
	t.Cleanup(server.Close)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	s := New(must(kube.Connect("", server.URL)), "n1", func() {})
	go s.followClusterPolicies(t.Context())
	await := func(what string, done func() bool) {
		for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%s did not happen: %+v", what, s.Take())
			}
		}
	}
	await("a list of v1alpha2", func() bool { return len(s.Take().Policies) == 1 })
	lost.Store(true)
	close(gone)
	await("a second look", func() bool { return checks.Load() > 1 || len(s.Take().Policies) == 0 })
	if u := s.Take(); len(u.Policies) != 1 || u.Err == nil {
		t.Errorf("got %+v", u)
	}
}
