package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"k3snet.io/k3snet/daemon/internal/kube"
)

const (
	listTimeout = 5 * time.Minute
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

// Watcher lists and watches one resource of the API, whose objects it keeps as T.
type Watcher[T any] struct {
	client     *kube.Client
	kind, path string
	// sample is the name of one object, for a list that costs little.
	sample string
	decode func(message) (T, error)
	store  interface {
		replace([]T)
		put(T)
		remove(name string)
		setErr(err error, refused bool)
	}

	listed bool
	// size is the number of objects in the last list.
	size int
	// version is the last one seen. It is empty if the server does not have it.
	version string
	// listAt is when the next list is due. It is zero if no watch can do without one.
	listAt       time.Time
	refusedSince time.Time
}

// Follow keeps the store current until ctx ends.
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
		w.store.setErr(err, false)
		return
	}
	if w.refusedSince.IsZero() {
		w.refusedSince = time.Now()
	}
	w.store.setErr(err, !w.listed || time.Since(w.refusedSince) >= refusalGrace)
}

// checkVersion calls for a list if the server's history has gone back, as after
// a restore from a backup. A watch from the future would stay silent.
func (w *Watcher[T]) checkVersion(ctx context.Context) error {
	var list struct {
		Metadata struct{ ResourceVersion string }
	}
	if err := w.client.Get(ctx, w.path+"?fieldSelector="+url.QueryEscape("metadata.name="+w.sample), &list); err != nil {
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
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// Any cached list will do at first. Later ones must not go back in time, and
	// only one with no version has to come from etcd.
	path := w.path
	if !w.listed {
		path += "?resourceVersion=0"
	} else if w.version != "" {
		path += "?resourceVersion=" + url.QueryEscape(w.version)
	}
	body, err := w.client.Stream(ctx, path, protobufType)
	if kube.LacksVersion(err) {
		w.version = ""
		return errors.Join(errResume, err)
	}
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	items, version, err := w.readList(body)
	if err != nil {
		return fmt.Errorf("listing %s: %w", w.kind, err)
	}
	w.version, w.listed, w.size = version, true, len(items)
	w.listLater(relistEvery)
	w.store.replace(items)
	return nil
}

func (w *Watcher[T]) readList(body io.Reader) (items []T, version string, err error) {
	s := newStream(body)
	left, err := s.openEnvelope()
	if err != nil {
		return nil, "", err
	}
	for left > 0 {
		num, size, err := s.header()
		if err != nil {
			return nil, "", err
		}
		value, err := s.next(size)
		if err != nil {
			return nil, "", err
		}
		used := uint64(protowire.SizeTag(num) + protowire.SizeBytes(len(value)))
		if used > left {
			return nil, "", errMalformed
		}
		left -= used
		switch num {
		case listMetadata:
			version = string(value.field(listVersion))
		case listItems:
			item, err := w.decode(value)
			if err != nil {
				return nil, "", err
			}
			items = append(items, item)
		}
	}
	if version == "" {
		return nil, "", errMalformed
	}
	return items, version, nil
}

func (w *Watcher[T]) watch(ctx context.Context) error {
	timeout := min(5*time.Minute+rand.N(5*time.Minute), max(time.Until(w.listAt), 0)+time.Second)
	ctx, cancel := context.WithTimeout(ctx, timeout+30*time.Second)
	defer cancel()
	path := fmt.Sprintf("%s?watch=true&allowWatchBookmarks=true&timeoutSeconds=%d&resourceVersion=%s",
		w.path, int(timeout.Seconds()), url.QueryEscape(w.version))
	body, err := w.client.Stream(ctx, path, protobufType)
	if kube.LacksVersion(err) {
		return errResume
	}
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	w.report(nil)
	for s := newStream(body); ; {
		event, err := s.event()
		switch {
		case err == nil:
			err = w.handle(event)
		case !errors.Is(err, errMalformed):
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

func (w *Watcher[T]) handle(event message) error {
	envelope := event.field(eventObject).field(eventRaw)
	if len(envelope) < len(envelopeMagic) {
		return errMalformed
	}
	object := envelope[len(envelopeMagic):].field(envelopeObject)
	metadata := object.field(objectMetadata)
	switch string(event.field(eventType)) {
	case "ERROR":
		return kube.ParseStatus(envelope)
	case "ADDED", "MODIFIED":
		item, err := w.decode(object)
		if err != nil {
			return err
		}
		w.store.put(item)
	case "DELETED":
		w.store.remove(string(metadata.field(metaName)))
	}
	w.version = string(metadata.field(metaVersion))
	return nil
}
