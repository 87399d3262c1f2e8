package cluster

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

const (
	protobufType = "application/vnd.kubernetes.protobuf"
	// maxObject is well above what the API server stores.
	maxObject   = 16 << 20
	listTimeout = 5 * time.Minute
	// maxRetry keeps reconnection after an outage under five seconds.
	maxRetry     = 2 * time.Second
	maxListRetry = 30 * time.Second
	refusalGrace = 10 * time.Second
)

// API follows the Nodes of a Kubernetes cluster.
type API struct {
	client  *kube.Client
	store   *Store
	decoder decoder
	buf     []byte
	// version is where the next watch resumes; empty calls for a list.
	version      string
	refusedSince time.Time
}

// NewAPI returns a source that fills store. self names this node; prefix
// starts flannel's annotations.
func NewAPI(client *kube.Client, store *Store, self, prefix string) *API {
	return &API{client: client, store: store, decoder: decoder{self: self, prefix: prefix}}
}

// Follow keeps the store current until ctx ends.
func (a *API) Follow(ctx context.Context) {
	var delay time.Duration
	for ctx.Err() == nil {
		var err error
		if a.version != "" {
			err = a.checkVersion(ctx)
		}
		listing := err == nil && a.version == ""
		if listing {
			err = a.Load(ctx)
		}
		limit := maxRetry
		if err == nil {
			start := time.Now()
			if err = a.watch(ctx); time.Since(start) > 10*time.Second {
				delay = 0
			}
		}
		if code := kube.Code(err); listing && (code == http.StatusTooManyRequests || code == http.StatusGatewayTimeout || errors.Is(err, errResume)) {
			// The server is there but struggles, and lists are what costs it most.
			limit = maxListRetry
		}
		if errors.Is(err, errResume) {
			if a.version = ""; delay < maxRetry {
				err = nil // routine, unless it keeps happening
			}
		}
		if err != nil && ctx.Err() == nil {
			a.store.setErr(a.soften(err))
		}
		// Jitter keeps a large cluster from coming back all at once.
		delay = min(2*delay+100*time.Millisecond, limit)
		select {
		case <-ctx.Done():
		case <-time.After(delay/2 + rand.N(delay/2)):
		}
	}
}

// checkVersion calls for a list if the server's history has gone back, as after
// a restore from a backup. A watch from the future would stay silent.
func (a *API) checkVersion(ctx context.Context) error {
	var list struct {
		Metadata struct{ ResourceVersion string }
	}
	if err := a.client.Get(ctx, "/api/v1/nodes?fieldSelector="+url.QueryEscape("metadata.name="+a.decoder.self), &list); err != nil {
		return err
	}
	theirs, _ := strconv.ParseUint(list.Metadata.ResourceVersion, 10, 64)
	if ours, err := strconv.ParseUint(a.version, 10, 64); err != nil || theirs < ours {
		a.version = ""
	}
	return nil
}

// soften reports a refusal as an outage until it has lasted: an API server that
// is starting refuses everyone until it has read its roles.
func (a *API) soften(err error) error {
	if !kube.Refused(err) {
		a.refusedSince = time.Time{}
		return err
	}
	if a.refusedSince.IsZero() {
		a.refusedSince = time.Now()
	}
	if a.store.View().Synced && time.Since(a.refusedSince) < refusalGrace {
		return errors.New(err.Error())
	}
	return err
}

// Load lists the Nodes once. The list is read one Node at a time, and the
// store is touched only if all of it arrived.
func (a *API) Load(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// Any cached list will do at first. Later ones must not go back in time.
	path := "/api/v1/nodes?resourceVersion=0"
	if a.store.View().Synced {
		path = "/api/v1/nodes"
	}
	body, err := a.client.Stream(ctx, path, protobufType)
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	nodes, version, err := a.readList(bufio.NewReaderSize(body, 64<<10))
	if err != nil {
		return fmt.Errorf("listing Nodes: %w", err)
	}
	a.version = version
	a.store.replace(nodes)
	return nil
}

// Objects travel in an envelope: four magic bytes, then a message whose second
// field is the object.
const (
	envelopeMagic  = "k8s\x00"
	envelopeObject = 2
	listMetadata   = 1
	listVersion    = 2
	listItems      = 2
	statusMessage  = 3
	statusCode     = 6
)

func (a *API) readList(r *bufio.Reader) (nodes map[string]*plan.Node, version string, err error) {
	if magic, err := a.read(r, 4); err != nil || string(magic) != envelopeMagic {
		return nil, "", errors.Join(errMalformed, err)
	}
	var left uint64
	for {
		num, size, _, err := readHeader(r)
		if err != nil {
			return nil, "", err
		}
		if num == envelopeObject {
			left = size
			break
		}
		if _, err := a.read(r, size); err != nil {
			return nil, "", err
		}
	}
	nodes = map[string]*plan.Node{}
	for left > 0 {
		num, size, header, err := readHeader(r)
		if err != nil {
			return nil, "", err
		}
		if size > left || header > left-size {
			return nil, "", errMalformed
		}
		left -= header + size
		value, err := a.read(r, size)
		if err != nil {
			return nil, "", err
		}
		switch num {
		case listMetadata:
			version = string(value.field(listVersion))
		case listItems:
			n, _, err := a.decode(value)
			if err != nil {
				return nil, "", err
			}
			nodes[n.Name] = n
		}
	}
	if version == "" {
		return nil, "", errMalformed
	}
	return nodes, version, nil
}

// readHeader reads the tag and length of a length-delimited field.
func readHeader(r *bufio.Reader) (num, size, header uint64, err error) {
	tag, err := binary.ReadUvarint(r)
	if err != nil {
		return 0, 0, 0, err
	}
	if tag&7 != 2 {
		return 0, 0, 0, errMalformed
	}
	size, err = binary.ReadUvarint(r)
	var scratch [binary.MaxVarintLen64]byte
	return tag >> 3, size, uint64(binary.PutUvarint(scratch[:], tag) + binary.PutUvarint(scratch[:], size)), err
}

// read returns the next size bytes, valid until the next call.
func (a *API) read(r io.Reader, size uint64) (message, error) {
	if size > maxObject {
		return nil, fmt.Errorf("%w: an object of %d bytes, where the limit is %d", errMalformed, size, maxObject)
	}
	a.buf = slices.Grow(a.buf[:0], int(size))[:size]
	_, err := io.ReadFull(r, a.buf)
	return a.buf, err
}

// decode returns the stored Node if nothing that we use has changed.
func (a *API) decode(encoded message) (n *plan.Node, changed bool, err error) {
	digest, err := a.decoder.scan(encoded)
	if err != nil {
		return nil, false, err
	}
	if old := a.store.get(string(a.decoder.raw.name)); old != nil && old.Digest == digest {
		return old, false, nil
	}
	return a.decoder.build(digest), true, nil
}

// errResume means that the watch cannot go on from our version.
var errResume = errors.New("the watch cannot be resumed")

func (a *API) watch(ctx context.Context) error {
	timeout := 5*time.Minute + rand.N(5*time.Minute)
	ctx, cancel := context.WithTimeout(ctx, timeout+30*time.Second)
	defer cancel()
	path := fmt.Sprintf("/api/v1/nodes?watch=true&allowWatchBookmarks=true&timeoutSeconds=%d&resourceVersion=%s",
		int(timeout.Seconds()), url.QueryEscape(a.version))
	body, err := a.client.Stream(ctx, path, protobufType)
	if code := kube.Code(err); code == http.StatusGone || code == http.StatusGatewayTimeout {
		return errResume
	}
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	a.refusedSince = time.Time{}
	a.store.setErr(nil)
	r := bufio.NewReaderSize(body, 32<<10)
	for {
		size, err := a.read(r, 4)
		if err != nil {
			// If the server is gone, the next attempt says so.
			return nil
		}
		event, err := a.read(r, uint64(binary.BigEndian.Uint32(size)))
		if err != nil && !errors.Is(err, errMalformed) {
			return nil
		}
		if err == nil {
			err = a.handle(event)
		}
		if err != nil {
			return errors.Join(errResume, err)
		}
	}
}

func (a *API) handle(event message) error {
	envelope := event.field(2).field(1)
	if len(envelope) < len(envelopeMagic) {
		return errMalformed
	}
	object := envelope[len(envelopeMagic):].field(envelopeObject)
	switch string(event.field(1)) {
	case "ERROR":
		return &kube.Error{Code: int(object.varint(statusCode)), Message: string(object.field(statusMessage))}
	case "ADDED", "MODIFIED":
		n, changed, err := a.decode(object)
		if err != nil {
			return err
		}
		if changed {
			a.store.put(n)
		}
	case "DELETED":
		a.store.remove(string(object.field(nodeMetadata).field(metaName)))
	}
	a.version = string(object.field(nodeMetadata).field(metaVersion))
	return nil
}

// OwnName returns this node's name: the configured one, else that of the node
// of the configured Pod, else the host name. client may be nil.
func OwnName(ctx context.Context, client *kube.Client, cfg config.Node) (string, error) {
	if cfg.Name != "" {
		return cfg.Name, nil
	}
	if client == nil || cfg.PodName == "" || cfg.PodNamespace == "" {
		name, err := os.Hostname()
		return strings.ToLower(strings.TrimSpace(name)), err
	}
	var pod struct{ Spec struct{ NodeName string } }
	path := "/api/v1/namespaces/" + url.PathEscape(cfg.PodNamespace) + "/pods/" + url.PathEscape(cfg.PodName)
	if err := client.Get(ctx, path, &pod); err != nil {
		return "", fmt.Errorf("finding the node of Pod %s/%s: %w", cfg.PodNamespace, cfg.PodName, err)
	}
	if pod.Spec.NodeName == "" {
		return "", fmt.Errorf("the Pod %s/%s is on no node", cfg.PodNamespace, cfg.PodName)
	}
	return pod.Spec.NodeName, nil
}
