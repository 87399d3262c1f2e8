package source

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

var comparing = cmp.Options{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomLabels(r *rand.Rand) map[string]string {
	labels := map[string]string{}
	for range r.IntN(3) {
		labels[pick(r, "a", "b", "ab")] = pick(r, "", "b", "x")
	}
	return labels
}

// randomPod returns a Pod, and what policies see of it if they see it.
func randomPod(r *rand.Rand) (*corev1.Pod, *spec.LocalPod) {
	o := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: pick(r, "a", "b"), Name: "p", GenerateName: "g", UID: "uid", CreationTimestamp: metav1.Unix(r.Int64N(1<<32), 0),
		Labels: randomLabels(r), Annotations: randomLabels(r), DeletionTimestamp: pick(r, nil, new(metav1.Unix(5, 0))),
	}}
	o.Spec.NodeName, o.Spec.HostNetwork, o.Spec.HostPID = "n1", r.IntN(8) == 0, r.IntN(2) == 0
	o.Status.Phase = pick[corev1.PodPhase](r, "Pending", "Running", "Running", "Unknown", "Succeeded", "Failed")
	o.Status.HostIP = "192.0.2.1"
	want := &spec.LocalPod{UID: "uid", Node: "n1", Pod: spec.Pod{
		Name: "p", Created: o.CreationTimestamp.Unix(), Identity: &spec.Identity{Namespace: o.Namespace, Labels: o.Labels},
	}}
	if r.IntN(4) == 0 {
		o.Annotations[corev1.MirrorPodAnnotationKey], want.UID = "static", "static"
	}
	for _, ip := range pick(r, nil, []string{"10.42.0.9"}, []string{"fd00::9", "10.42.0.9"}) {
		o.Status.PodIPs, want.Addrs = append(o.Status.PodIPs, corev1.PodIP{IP: ip}), append(want.Addrs, netip.MustParseAddr(ip))
	}
	for range r.IntN(3) {
		protocol := r.IntN(3)
		port := spec.NamedPort{
			Name: pick(r, "", "dns", "web"), Protocol: []spec.Protocol{6, 17, 132}[protocol], Number: pick[uint16](r, 53, 65535),
		}
		c := corev1.Container{Name: "c", Ports: []corev1.ContainerPort{
			{Name: port.Name, HostPort: 9, ContainerPort: int32(port.Number), Protocol: []corev1.Protocol{"TCP", "UDP", "SCTP"}[protocol]},
		}}
		kind := pick(r, "main", "init", "sidecar")
		if kind == "sidecar" {
			c.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		}
		if kind == "main" {
			o.Spec.Containers = append(o.Spec.Containers, c)
		} else {
			o.Spec.InitContainers = append(o.Spec.InitContainers, c)
		}
		if kind != "init" && port.Name != "" && !slices.Contains(want.Ports, port) {
			want.Ports = append(want.Ports, port)
		}
	}
	text := func(p spec.NamedPort) string { return fmt.Sprintf("%s %3d %5d", p.Name, p.Protocol, p.Number) }
	slices.SortFunc(want.Ports, func(a, b spec.NamedPort) int { return strings.Compare(text(a), text(b)) })
	if o.Spec.HostNetwork || o.Status.Phase == "Succeeded" || o.Status.Phase == "Failed" {
		return o, nil
	}
	return o, want
}

func TestDecodesThePodsThatKubernetesEncodes(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var ids identities
	shared := map[string]*spec.Identity{}
	for range 2000 {
		o, want := randomPod(r)
		encoded := watch.Message(must(o.Marshal()))
		local, peer := must(ids.decodeLocal(encoded)), must(ids.decodePeer(encoded))
		diff := cmp.Diff(want, local.value, comparing)
		if diff != "" || local.ignored != (want == nil) || local.key != (key{o.Namespace, "p"}) {
			t.Fatalf("%+v gave %+v:\n%s", o, local, diff)
		}
		if isPeer := want != nil && len(want.Addrs) > 0; peer.key != local.key || isPeer != (peer.value != nil) {
			t.Fatalf("%+v gave the peer %+v", o, peer)
		}
		if peer.value != nil {
			text := fmt.Sprint(*want.Identity)
			if !samePod(peer.value, &local.value.Pod) || shared[text] != nil && shared[text] != peer.value.Identity {
				t.Fatalf("%s is not shared", text)
			}
			shared[text] = peer.value.Identity
		}
	}
}

func TestDecodesNodesAndNamespaces(t *testing.T) {
	meta := metav1.ObjectMeta{Name: "x", Labels: map[string]string{"a": "b", "c": ""}, Annotations: map[string]string{"d": "e"}}
	node := corev1.Node{ObjectMeta: meta, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
		{Type: "Hostname", Address: "192.0.2.9"}, {Type: "InternalIP", Address: "192.0.2.1"}, {Type: "InternalIP", Address: "junk"},
		{Type: "ExternalIP", Address: "fd00::1"}, {Type: "ExternalIP", Address: "::ffff:192.0.2.1"},
	}}}
	namespace := corev1.Namespace{ObjectMeta: meta}
	got := fmt.Sprint(must(decodeNode(must(node.Marshal()))).value, must(decodeNamespace(must(namespace.Marshal()))))
	if want := "{map[a:b c:] [192.0.2.1 fd00::1]} {{ x} map[a:b c:] false}"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestManyPodsAreSmallAndLeaveNothing(t *testing.T) {
	const pods = 50_000
	s := newRig(t)
	s.scope(spec.Scope{AllPods: true})
	before := liveHeap()
	var list []entry[*spec.Pod]
	for i := range pods {
		o := corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Namespace: fmt.Sprint("ns", i%100), Name: fmt.Sprintf("checkout-7d9f8b6c54-%05d", i),
			Labels: map[string]string{"app": fmt.Sprint(i % 1000)},
		}}
		o.Status.PodIPs = []corev1.PodIP{{IP: fmt.Sprintf("10.42.%d.%d", i>>8, i&255)}}
		list = append(list, must(s.identities.decodePeer(must(o.Marshal()))))
	}
	s.peers.wide.Replace(list)
	if n := len(s.Take().Pods); n != pods {
		t.Fatalf("%d Pods were handed on", n)
	}
	each := (liveHeap() - before) / pods
	t.Logf("%d bytes for each Pod", each)
	if each > 220 {
		t.Error("that is too much")
	}
	moved := &spec.Pod{Identity: &spec.Identity{}}
	if n := testing.AllocsPerRun(100, func() {
		s.peers.wide.Put(entry[*spec.Pod]{key: key{"ns1", "x"}, value: moved})
		s.Take()
		s.peers.wide.Remove("ns1", "x")
		s.Take()
	}); n > 10 {
		t.Errorf("a Pod that comes and goes takes %v allocations", n)
	}

	s.scope(spec.Scope{})
	s.Take()
	for deadline, left := time.Now().Add(time.Minute), 1; left > 0; time.Sleep(10 * time.Millisecond) {
		runtime.GC()
		s.identities.mu.Lock()
		left = len(s.identities.known)
		s.identities.mu.Unlock()
		if time.Now().After(deadline) {
			t.Fatalf("%d identities are left", left)
		}
	}
}

func FuzzObjects(f *testing.F) {
	o, _ := randomPod(rand.New(rand.NewPCG(1, 2)))
	f.Add(must(o.Marshal()))
	f.Fuzz(func(t *testing.T, data []byte) {
		var ids identities
		_, _ = decodeNode(data)
		_, _ = ids.decodeLocal(data)
		if e, _ := ids.decodePeer(data); e.value != nil && (len(e.value.Addrs) == 0 || !e.value.Addrs[0].IsValid()) {
			t.Errorf("a peer has the addresses %v", e.value.Addrs)
		}
	})
}
