package source

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
)

// A feed is the state of one watch. Its Source's lock guards it.
type feed struct {
	source *Source
	kind   string
	listed bool
	err    error

	cancel  context.CancelFunc
	stopped bool
	// unwanted is since when, or zero.
	unwanted time.Time
}

// start runs follow until the feed is stopped.
func (f *feed) start(ctx context.Context, follow func(context.Context)) {
	ctx, f.cancel = context.WithCancel(ctx)
	f.source.running.Go(func() { follow(ctx) })
}

// update is the Source's, but ignores what a stopped watch still says.
func (f *feed) update(change func() bool) {
	f.source.update(func() bool { return !f.stopped && change() })
}

// setState reports whether that is news. Every attempt makes a new error, which is news only if it reads differently.
func (f *feed) setState(listed bool, err error) bool {
	news := listed != f.listed || fmt.Sprint(err) != fmt.Sprint(f.err)
	f.listed, f.err = listed, err
	f.source.restate = f.source.restate || news
	return news
}

func (f *feed) SetErr(err error, _ bool) {
	f.update(func() bool { return f.setState(f.listed, err) })
}

// A round is one look at which watches should run.
type round struct {
	linger time.Duration
	// waiting is set if a watch goes on that is not wanted.
	waiting, stopped bool
}

// due reports whether f has been unwanted for long enough. One that has no list yet is not worth keeping.
func (r *round) due(f *feed, wanted bool) bool {
	if wanted {
		f.unwanted = time.Time{}
		return false
	}
	if f.unwanted.IsZero() {
		f.unwanted = time.Now()
	}
	r.waiting = true
	return !f.listed || time.Since(f.unwanted) >= r.linger
}

func (r *round) stop(f *feed) {
	f.cancel()
	f.stopped, r.stopped = true, true
}

type key struct{ namespace, name string }

// An entry is a decoded object. It is ignored if policies cannot see it.
type entry[V any] struct {
	key
	value   V
	ignored bool
}

// A table holds the objects of one watch. A value stays the very same until it differs.
type table[V any] struct {
	feed
	values  map[key]V
	changed bool
}

func newTable[V any](s *Source, kind string) *table[V] {
	return &table[V]{feed: feed{source: s, kind: kind}, values: map[key]V{}}
}

// keep starts or stops the watch that fills *t, and reports whether it has stopped it.
func keep[V any](ctx context.Context, s *Source, r *round, t **table[V], wanted bool,
	resource watch.Resource, decode func(watch.Message) (entry[V], error),
) bool {
	switch {
	case *t == nil && wanted:
		*t = newTable[V](s, resource.Kind)
		(*t).start(ctx, watch.New(s.client, resource, decode, *t).Follow)
	case *t != nil && r.due(&(*t).feed, wanted):
		r.stop(&(*t).feed)
		*t = nil
		return true
	}
	return false
}

func (t *table[V]) Replace(entries []entry[V]) {
	t.update(func() bool {
		news := false
		present := make(map[key]bool, len(entries))
		for _, e := range entries {
			present[e.key] = true
			news = t.set(e) || news
		}
		for k := range t.values {
			if !present[k] {
				news = t.set(entry[V]{key: k, ignored: true}) || news
			}
		}
		return t.setState(true, nil) || news
	})
}

func (t *table[V]) Put(e entry[V]) { t.update(func() bool { return t.set(e) }) }

func (t *table[V]) Remove(namespace, name string) {
	t.Put(entry[V]{key: key{namespace, name}, ignored: true})
}

// set reports whether it has changed anything.
func (t *table[V]) set(e entry[V]) bool {
	switch old, found := t.values[e.key]; {
	case e.ignored && found:
		delete(t.values, e.key)
	case e.ignored || found && reflect.DeepEqual(old, e.value):
		return false
	default:
		t.values[e.key] = e.value
	}
	t.changed = true
	return true
}

// takeChange reports whether the values have changed since the last call. t may be nil.
func (t *table[V]) takeChange() (changed bool) {
	if t != nil {
		changed, t.changed = t.changed, false
	}
	return changed
}

// state returns the table's feed, or nil if t is.
func (t *table[V]) state() *feed {
	if t == nil {
		return nil
	}
	return &t.feed
}

// sorted returns the values by namespace and name.
func (t *table[V]) sorted() []V {
	values := make([]V, 0, len(t.values))
	byName := func(a, b key) int { return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.name, b.name)) }
	for _, k := range slices.SortedFunc(maps.Keys(t.values), byName) {
		values = append(values, t.values[k])
	}
	return values
}
