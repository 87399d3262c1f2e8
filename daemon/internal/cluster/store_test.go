package cluster

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
)

func sameSlice(a, b []*plan.Node) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }

func TestViewsChangeOnlyWhereNodesDo(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	calls := 0
	store := NewStore(func() { calls++ })
	store.Replace(nil)
	uids := map[string]string{}
	for step := range 3000 {
		before, callsBefore := store.View(), calls
		held := slices.Clone(before.Nodes)
		name, uid := fmt.Sprint("n", random.IntN(12)), fmt.Sprint("u", random.IntN(2))
		oldUID := uids[name]
		switch random.IntN(3) {
		case 0:
			uids[name] = uid
			store.Put(&plan.Node{Name: name, UID: uid})
		case 1:
			delete(uids, name)
			store.Remove("", name)
		case 2:
			uids[name] = uid
			var all []*plan.Node
			for name, uid := range uids {
				all = append(all, &plan.Node{Name: name, UID: uid})
			}
			store.Replace(all)
		}
		after, changed := store.View(), uids[name] != oldUID
		if !slices.Equal(before.Nodes, held) {
			t.Fatalf("step %d changed a View that was handed out", step)
		}
		if sameSlice(before.Nodes, after.Nodes) == changed || (calls > callsBefore) != changed {
			t.Fatalf("step %d: changed is %t, with %d calls and the same slice: %t", step, changed, calls-callsBefore, changed)
		}
		sorted := slices.IsSortedFunc(after.Nodes, func(a, b *plan.Node) int { return strings.Compare(a.Name, b.Name) })
		if !sorted || len(after.Nodes) != len(uids) {
			t.Fatalf("step %d: %d Nodes of %d, sorted: %t", step, len(after.Nodes), len(uids), sorted)
		}
		for _, n := range after.Nodes {
			if kept := n == before.Node(n.Name); n.UID != uids[n.Name] || kept == (changed && n.Name == name) {
				t.Fatalf("step %d, about %s: %+v kept its pointer: %t", step, name, n, kept)
			}
		}
	}
}

func TestChangesBetweenViewsCopyOnce(t *testing.T) {
	store := NewStore(func() {})
	store.Replace([]*plan.Node{{Name: "a"}, {Name: "b"}})
	store.View()
	store.Put(&plan.Node{Name: "a", UID: "1"})
	copied := store.view.Nodes
	store.Put(&plan.Node{Name: "b", UID: "1"})
	if !sameSlice(copied, store.View().Nodes) {
		t.Error("the Nodes were copied although nobody held them")
	}
}

func TestRelistKeepsUnchangedNodes(t *testing.T) {
	store := NewStore(func() {})
	list := &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "9"}, Items: []corev1.Node{*object1(), *object1()}}
	list.Items[1].Name = "n2"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(append([]byte(kube.ProtobufMagic), encode(t, &runtime.Unknown{Raw: encode(t, list)})...))
	}))
	defer server.Close()
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	client, err := kube.Connect("", server.URL)
	must(t, err)
	api := NewAPI(client, store, "n1", prefix)
	relist := func() View {
		must(t, api.Load(t.Context()))
		return store.View()
	}
	first := relist()
	list.Items[0].ResourceVersion = "10"
	if !sameSlice(first.Nodes, relist().Nodes) {
		t.Error("a list with nothing new gave another slice")
	}
	list.Items[1].UID = "u2"
	if third := relist(); third.Node("n1") != first.Node("n1") || third.Node("n2").UID != "u2" {
		t.Errorf("after n2 changed: %+v, %+v", third.Node("n1"), third.Node("n2"))
	}
}

func TestOnlyANewErrorIsAChange(t *testing.T) {
	calls := 0
	store := NewStore(func() { calls++ })
	store.Replace(nil)
	for i, refused := range []bool{false, true} {
		store.SetErr(errors.New("no"), refused)
		store.SetErr(errors.New("no"), refused)
		if v := store.View(); v.Err == nil || v.Refused != refused || calls != i+2 {
			t.Errorf("%+v after %d calls", v, calls)
		}
	}
	store.SetErr(nil, false)
	store.Replace(nil)
	if v := store.View(); v.Err != nil || calls != 4 {
		t.Errorf("%+v after %d calls", v, calls)
	}
}

const twoNodes = "nodes:\n- {name: b, addresses: [192.0.2.2]}\n- {name: a, addresses: [192.0.2.1], podCIDRs: [10.42.1.0/24]}\n"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestFollowsANodesFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nodes.yaml")
	changed := make(chan struct{}, 10)
	store := NewStore(func() { changed <- struct{}{} })
	next := func() View {
		t.Helper()
		select {
		case <-changed:
		case <-time.After(time.Minute):
			t.Fatal("the View did not change")
		}
		return store.View()
	}
	put := func(create func(string) error) {
		must(t, create(path+".new"))
		must(t, os.Rename(path+".new", path))
	}
	text := func(s string) func(string) error {
		return func(p string) error { return os.WriteFile(p, []byte(s), 0o600) }
	}
	fifo := func(p string) error { return unix.Mkfifo(p, 0o600) }

	// The first list may come through a pipe.
	put(fifo)
	go func() { _ = text(twoNodes)(path) }()
	file := NewFile(path, store, "a")
	must(t, file.Load(t.Context()))
	first := next()
	go file.Follow(t.Context())

	put(text(strings.Replace(twoNodes, "192.0.2.2", "192.0.2.3", 1)))
	second := next()
	if second.Node("a") != first.Node("a") || second.Node("b").Internal[0].String() != "192.0.2.3" {
		t.Errorf("after b changed: %+v, %+v", second.Node("a"), second.Node("b"))
	}
	put(fifo)
	if v := next(); fmt.Sprint(v.Err) != path+": not a regular file" || !sameSlice(v.Nodes, second.Nodes) {
		t.Errorf("with a FIFO: %+v", v)
	}
	put(text("# the same again\n" + strings.Replace(twoNodes, "192.0.2.2", "192.0.2.3", 1)))
	if v := next(); v.Err != nil || !sameSlice(v.Nodes, second.Nodes) {
		t.Errorf("with the same list again: %+v", v)
	}
}

func TestWaitingForAPipeEndsWithTheContext(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nodes.yaml")
	must(t, unix.Mkfifo(path, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := NewFile(path, NewStore(func() {}), "a").Load(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	must(t, os.WriteFile(path, nil, 0o600)) // releases the reader
}
