package watch

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// names is a Store.
type names struct {
	list    []string
	err     error
	refused bool
}

func (n *names) Replace(list []string)          { *n = names{list: list} }
func (n *names) Put(string)                     {}
func (n *names) Remove(_, _ string)             {}
func (n *names) SetErr(err error, refused bool) { n.err, n.refused = err, refused }

func encode(t *testing.T, m interface{ Marshal() ([]byte, error) }) []byte {
	data, err := m.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// A script is an API server whose lists and watches the test answers one by one.
// The Watcher rests while a request is open, so the test may look at it then.
type script struct {
	*Watcher[string]
	t        *testing.T
	nodes    names
	requests chan *http.Request
	answers  chan func(http.ResponseWriter)
}

func newScript(t *testing.T) *script {
	s := &script{t: t, requests: make(chan *http.Request), answers: make(chan func(http.ResponseWriter))}
	ctx, cancel := context.WithCancel(t.Context())
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("fieldSelector") {
			_, _ = fmt.Fprint(w, `{"metadata": {"resourceVersion": "100"}}`)
			return
		}
		select {
		case s.requests <- r:
		case <-ctx.Done():
		}
		select {
		case answer := <-s.answers:
			answer(w)
		case <-ctx.Done():
		}
	}))
	t.Cleanup(func() { cancel(); server.Close() })
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	client, err := kube.Connect("", server.URL)
	if err != nil {
		t.Fatal(err)
	}
	name := func(m Message) (string, error) { return string(m.Field(ObjectMetadata).Field(MetaName)), nil }
	s.Watcher = New(client, Resource{Kind: "Nodes", Path: kube.NodesPath, Sample: Named(kube.NodesPath, "n1")}, name, &s.nodes)
	go s.Follow(ctx)
	return s
}

// want waits for a request such as "list 9" or "watch 9".
func (s *script) want(request string) {
	s.t.Helper()
	select {
	case r := <-s.requests:
		verb := map[bool]string{false: "list ", true: "watch "}[r.URL.Query().Has("watch")]
		if got := strings.TrimSpace(verb + r.URL.Query().Get("resourceVersion")); got != request {
			s.t.Fatalf("got %q, want %q", got, request)
		}
	case <-time.After(time.Minute):
		s.t.Fatalf("no %q came", request)
	}
}

func (s *script) wrap(m interface{ Marshal() ([]byte, error) }) []byte {
	return append([]byte(envelopeMagic), encode(s.t, &runtime.Unknown{Raw: encode(s.t, m)})...)
}

func (s *script) send(code int, retryAfter string, body []byte) {
	s.answers <- func(w http.ResponseWriter) {
		w.Header().Set("Retry-After", retryAfter)
		w.WriteHeader(code)
		_, _ = w.Write(body)
	}
}

func (s *script) sendList(version string, names ...string) {
	list := &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: version}}
	for _, name := range names {
		list.Items = append(list.Items, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	s.send(http.StatusOK, "", s.wrap(list))
}

func (s *script) sendErrorEvent(code int32) {
	event := encode(s.t, &metav1.WatchEvent{Type: "ERROR", Object: runtime.RawExtension{Raw: s.wrap(&metav1.Status{Code: code})}})
	s.send(http.StatusOK, "", slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(len(event))), event))
}

// start lists these Nodes at version 9, and leaves the watch open.
func (s *script) start(names ...string) {
	s.want("list 0")
	s.sendList("9", names...)
	s.want("watch 9")
}

func TestRelistsFromTheCacheWhileItCan(t *testing.T) {
	s := newScript(t)
	s.start("n1")
	s.sendErrorEvent(http.StatusTooManyRequests)
	s.want("watch 9")
	s.sendErrorEvent(http.StatusGone)
	s.want("list 9")
	tooNew := &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge}}}
	s.send(http.StatusGatewayTimeout, "", s.wrap(&metav1.Status{Details: tooNew}))
	s.want("list")
	s.sendList("7", "n1")
	s.want("watch 7")
}

func TestBusyServerIsHeardAndHeeded(t *testing.T) {
	s := newScript(t)
	s.want("list 0")
	start := time.Now()
	s.send(http.StatusTooManyRequests, "1", s.wrap(&metav1.Status{Message: "storage is initializing"}))
	s.want("list 0")
	if err := fmt.Sprint(s.nodes.err); time.Since(start) < time.Second || err != "storage is initializing (HTTP 429)" {
		t.Errorf("the next list came after %v, and the error is %s", time.Since(start), err)
	}
}

func TestRelistFindsWhatARestoreHid(t *testing.T) {
	s := newScript(t)
	s.start("lost", "n1")
	wantDue := func(least time.Duration) {
		t.Helper()
		if due := time.Until(s.listAt); due < least/2 || due > 2*(least+2*time.Second) {
			t.Fatalf("the next list is due in %v, want %v to twice that", due, least)
		}
	}
	relist := func(version string, names ...string) {
		t.Helper()
		s.listAt = time.Now()
		s.send(http.StatusOK, "", nil)
		s.want("list 9")
		s.sendList(version, names...)
		s.want("watch " + version)
		wantDue(relistEvery)
	}
	wantDue(relistEvery)
	relist("9", "lost", "n1")

	s.send(http.StatusServiceUnavailable, "", nil)
	s.want("watch 9")
	wantDue(relistAfterOutage)
	relist("100", "n1")
	if v := s.nodes; len(v.list) != 1 || v.err != nil {
		t.Errorf("after the list: %+v", v)
	}
}

func TestOnlyALastingRefusalCounts(t *testing.T) {
	var store names
	w := New(nil, Resource{}, nil, Store[string](&store))
	refusal := &kube.Error{Code: http.StatusForbidden}
	check := func(when string, err error, refused bool) {
		t.Helper()
		w.report(err)
		if !errors.Is(store.err, err) || store.refused != refused {
			t.Errorf("%s: error %v, refused %t", when, store.err, store.refused)
		}
	}
	check("before the first list", refusal, true)
	w.listed = true
	check("watching", nil, false)
	check("at first", refusal, false)
	w.refusedSince = w.refusedSince.Add(-refusalGrace)
	check("later", refusal, true)
	check("in an outage", errors.New("no route to host"), false)
}

func TestListThatIsCutShortIsRefused(t *testing.T) {
	node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1"}}
	raw := encode(t, &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "9"}, Items: []corev1.Node{node, node}})
	whole := append([]byte(envelopeMagic), encode(t, &runtime.Unknown{TypeMeta: runtime.TypeMeta{Kind: "NodeList"}, Raw: raw})...)
	for json, list := range map[bool][]byte{
		false: whole[:bytes.Index(whole, raw)+len(raw)],
		true:  []byte(`{"kind": "List", "metadata": {"resourceVersion": "9"}, "items": [{"a": [1]}, {}]}`),
	} {
		for size := range len(list) + 1 {
			items := 0
			version, err := Resource{JSON: json}.format().list(bytes.NewReader(list[:size]), func(Message) error { items++; return nil })
			if (err == nil) != (size == len(list)) || err == nil && (items != 2 || version != "9") {
				t.Fatalf("JSON %t: %d of %d bytes gave %d items at version %q: %v", json, size, len(list), items, version, err)
			}
		}
	}
}

func TestJSONEventsEndOrAreMalformed(t *testing.T) {
	const first = `{"type": "DELETED", "object": {"metadata": {"namespace": "a", "name": "b", "resourceVersion": "7"}}}` + "\n"
	for rest, malformed := range map[string]bool{
		"": false, `{"type": "ADD`: false, "<html>": true, `{"type": 1}`: true, `{"type": "` + strings.Repeat("x", 2*maxObject): true,
	} {
		next := jsonEvents(strings.NewReader(first + rest))
		if e, err := next(); err != nil || fmt.Sprintf("%s %s/%s %s", e.kind, e.namespace, e.name, e.version) != "DELETED a/b 7" {
			t.Fatalf("got %s, %v", e, err)
		}
		if _, err := next(); err == nil || errors.Is(err, ErrMalformed) != malformed {
			t.Errorf("%.20q: %v", rest, err)
		}
	}
}
