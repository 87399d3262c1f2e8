// Package watch lists and watches a resource of the API, one object at a time.
package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
)

const (
	listTimeout, getTimeout = 5 * time.Minute, 30 * time.Second
	// maxRetry keeps reconnection after an outage under five seconds.
	maxRetry     = 2 * time.Second
	maxListRetry = 30 * time.Second
	// A watch that lasts for steadyWatch starts the retry delays afresh.
	steadyWatch = 10 * time.Second
	// An API server that is starting refuses everyone until it has read its
	// roles. For refusalGrace, a refusal therefore counts as an outage.
	refusalGrace = 10 * time.Second
	// A restore from a backup escapes checkVersion once the new history has
	// overtaken ours. So we list now and then, and sooner after an outage.
	relistEvery, relistAfterOutage = 30 * time.Minute, time.Minute
)

// errResume means that the watch cannot go on from our version.
var errResume = errors.New("the watch cannot be resumed")

// ErrMalformed means that an answer cannot be read.
var ErrMalformed = errors.New("the API server sent a malformed answer")

// Resource says which objects to follow.
type Resource struct {
	// Kind is the plural, for messages.
	Kind, Path string
	// Fields is a field selector, or empty.
	Fields string
	// Sample is the path of a list that costs little. See Named.
	Sample string
	// JSON is for custom resources, which have no protobuf form.
	JSON bool
	// Latest refuses a first list from a cache that lags.
	Latest bool
	// Optional makes Follow return when the API does not serve the resource.
	Optional bool
}

// Named returns the path of a list of at most one object. If the objects have
// namespaces the collection must be that of one, or the server searches them all.
func Named(collection, name string) string {
	return collection + "?fieldSelector=" + url.QueryEscape("metadata.name="+name)
}

// Store is told what a Watcher sees.
type Store[T any] interface {
	// Replace takes over a complete list, in any order.
	Replace([]T)
	Put(T)
	Remove(namespace, name string)
	// SetErr says why the objects may be out of date, or with nil that they are current.
	// refused is about credentials or rights, and not the brief refusal of a server that is restarting.
	SetErr(err error, refused bool)
}

// A format is an encoding of lists and watches.
type format struct {
	mediaType string
	// list hands on each item. It fails if the list is cut short.
	list func(body io.Reader, each func(Message) error) (version string, err error)
	// events returns a function that reads the next event, which is valid until the next call.
	events func(body io.Reader) func() (event, error)
}

// An event's object is a Status, in the form of a whole answer, if its kind is ERROR.
type event struct{ kind, object, namespace, name, version Message }

// Watcher lists and watches one resource of the API, whose objects it keeps as T.
type Watcher[T any] struct {
	client   *kube.Client
	resource Resource
	format   format
	decode   func(Message) (T, error)
	store    Store[T]

	listed bool
	// size is the number of objects in the last list.
	size int
	// version is the last one seen. It is empty if the server does not have it.
	version string
	// listAt is when the next list is due. It is zero if no watch can do without one.
	listAt       time.Time
	refusedSince time.Time
}

// New returns a Watcher that fills store. decode must not keep the Message.
func New[T any](client *kube.Client, r Resource, decode func(Message) (T, error), store Store[T]) *Watcher[T] {
	return &Watcher[T]{client: client, resource: r, format: r.format(), decode: decode, store: store}
}

func (r Resource) format() format {
	if r.JSON {
		return format{"application/json", jsonList, jsonEvents}
	}
	return format{protobufType, protobufList, protobufEvents}
}

// url returns the path with query and the field selector.
func (r Resource) url(query url.Values) string {
	if r.Fields != "" {
		query.Set("fieldSelector", r.Fields)
	}
	return strings.TrimSuffix(r.Path+"?"+query.Encode(), "?")
}

// Follow keeps the store current until ctx ends, or an optional resource is not found.
func (w *Watcher[T]) Follow(ctx context.Context) {
	var delay time.Duration
	for ctx.Err() == nil {
		var err error
		if w.version != "" {
			err = w.checkVersion(ctx)
		}
		listing := err == nil && !time.Now().Before(w.listAt)
		if listing {
			err = w.Load(ctx)
		}
		if err == nil {
			start := time.Now()
			err = w.watch(ctx)
			if time.Since(start) > steadyWatch {
				delay = 0
			}
		}
		if w.resource.Optional && kube.Code(err) == http.StatusNotFound {
			return
		}

		lost := errors.Is(err, errResume)
		if lost {
			w.listAt = time.Time{}
		} else if err != nil && !w.listAt.IsZero() {
			w.listLater(relistAfterOutage)
		}
		// Having to list again is routine, unless it keeps happening.
		routine := lost && delay < maxRetry
		if err != nil && !routine && ctx.Err() == nil {
			w.report(err)
		}

		// Lists are what costs a struggling server most.
		limit := maxRetry
		struggles := lost || kube.Code(err) == http.StatusTooManyRequests || kube.Code(err) == http.StatusGatewayTimeout
		if listing && struggles {
			limit = maxListRetry
		}
		// Jitter keeps a large cluster from coming back all at once.
		delay = min(2*delay+100*time.Millisecond, limit)
		select {
		case <-ctx.Done():
		case <-time.After(kube.RetryAfter(err) + delay/2 + rand.N(delay/2)):
		}
	}
}

// listLater sets the time of the next list. The more objects there are, the more
// a list costs and the more nodes ask for one, so the further apart they are.
func (w *Watcher[T]) listLater(least time.Duration) {
	least += time.Duration(w.size) * time.Second
	w.listAt = time.Now().Add(least + rand.N(least))
}

// report tells the store why it is out of date, or with nil that it is current.
func (w *Watcher[T]) report(err error) {
	if !kube.Refused(err) {
		w.refusedSince = time.Time{}
		w.store.SetErr(err, false)
		return
	}
	if w.refusedSince.IsZero() {
		w.refusedSince = time.Now()
	}
	w.store.SetErr(err, !w.listed || time.Since(w.refusedSince) >= refusalGrace)
}

// checkVersion calls for a list if the server's history has gone back, as after
// a restore from a backup. A watch from the future would stay silent.
func (w *Watcher[T]) checkVersion(ctx context.Context) error {
	var list struct {
		Metadata struct{ ResourceVersion string }
	}
	if err := w.client.Get(ctx, w.resource.Sample, &list); err != nil {
		return err
	}
	theirs, _ := strconv.ParseUint(list.Metadata.ResourceVersion, 10, 64)
	if ours, err := strconv.ParseUint(w.version, 10, 64); err != nil || theirs < ours {
		w.version, w.listAt = "", time.Time{}
	}
	return nil
}

// Load lists the objects once. The store is touched only if all of them arrive.
func (w *Watcher[T]) Load(ctx context.Context) error {
	// Any cached list will do at first. Later ones must not go back in time, and
	// only one with no version has to come from etcd.
	from := w.version
	if !w.listed && !w.resource.Latest {
		from = AnyVersion
	}
	var items []T
	version, err := List(ctx, w.client, w.resource, from, func(m Message) error {
		item, err := w.decode(m)
		items = append(items, item)
		return err
	})
	if kube.LacksVersion(err) {
		w.version = ""
		return errors.Join(errResume, err)
	}
	if err != nil {
		return err
	}
	w.version, w.listed, w.size = version, true, len(items)
	w.listLater(relistEvery)
	w.store.Replace(items)
	return nil
}

// AnyVersion asks for a list from the server's cache.
const AnyVersion = "0"

// List hands on the objects as they are at version from or later, and returns the list's version. An empty from means now.
func List(ctx context.Context, client *kube.Client, r Resource, from string, each func(Message) error) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	query, f := url.Values{}, r.format()
	if from != "" {
		query.Set("resourceVersion", from)
	}
	body, err := client.Stream(ctx, r.url(query), f.mediaType)
	if err != nil {
		return "", err
	}
	defer func() { _ = body.Close() }()
	version, err = f.list(body, each)
	if err == nil && version == "" {
		err = ErrMalformed
	}
	if err != nil {
		return "", fmt.Errorf("listing %s: %w", r.Kind, err)
	}
	return version, nil
}

func (w *Watcher[T]) watch(ctx context.Context) error {
	timeout := min(5*time.Minute+rand.N(5*time.Minute), max(time.Until(w.listAt), 0)+time.Second)
	ctx, cancel := context.WithTimeout(ctx, timeout+30*time.Second)
	defer cancel()
	body, err := w.client.Stream(ctx, w.resource.url(url.Values{
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {w.version},
		"timeoutSeconds": {strconv.Itoa(int(timeout.Seconds()))},
	}), w.format.mediaType)
	if kube.LacksVersion(err) {
		return errResume
	}
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	w.report(nil)
	for next := w.format.events(body); ; {
		e, err := next()
		switch {
		case err == nil:
			err = w.handle(e)
		case !errors.Is(err, ErrMalformed):
			// The watch has ended. If the server is gone, the next attempt says so.
			return nil
		}
		if kube.Code(err) == http.StatusTooManyRequests {
			return err
		}
		if err != nil {
			return errors.Join(errResume, err)
		}
	}
}

func (w *Watcher[T]) handle(e event) error {
	switch string(e.kind) {
	case "ERROR":
		return kube.ParseStatus(e.object)
	case "ADDED", "MODIFIED":
		item, err := w.decode(e.object)
		if err != nil {
			return err
		}
		w.store.Put(item)
	case "DELETED":
		w.store.Remove(string(e.namespace), string(e.name))
	}
	w.version = string(e.version)
	return nil
}
