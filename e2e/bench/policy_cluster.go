package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const (
	namespaces  = 100
	podsPerPeer = 50
	// No policy is in this namespace, and none admits it.
	unguarded = "unguarded"
)

// A workload is the apps in the API server. Each has a policy that admits the next app and a tenth of the namespaces.
type workload struct {
	*bench
	*lab.API
	apps, pods, remotePods, peers int
	// model is a running Pod as the API server stores it.
	model *corev1.Pod
}

func namespaceOf(app int) string { return fmt.Sprint("team-", app%namespaces) }

func appPod(name string, app int) *corev1.Pod {
	o := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: namespaceOf(app)}}
	o.Labels = map[string]string{"app": fmt.Sprint("app-", app), "pod-template-hash": fmt.Sprint(7654321 + app)}
	return o
}

func newWorkload(b *bench, api *lab.API) *workload {
	w := &workload{bench: b, API: api, model: &corev1.Pod{}}
	api.GrantPolicyRights()
	api.CreateNamespace(unguarded, nil)
	for i := range namespaces {
		api.CreateNamespace(namespaceOf(i), map[string]string{"tenth": fmt.Sprint(i % 10)})
	}
	api.Request("POST", lab.Pods(unguarded), `{"metadata": {"name": "model", "labels": {"app": "model"}}, "spec": {"containers": [{
		"name": "main", "image": "registry.example.com/team/service:v1.2.3", "ports": [{"name": "http", "containerPort": 8080}],
		"env": [{"name": "LOG_LEVEL", "value": "info"}], "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
		"readinessProbe": {"httpGet": {"path": "/healthz", "port": "http"}}}]}}`, nil)
	status := corev1.PodStatus{Phase: corev1.PodRunning, StartTime: new(metav1.Now()), ContainerStatuses: []corev1.ContainerStatus{{
		Name: "main", Ready: true, Image: "registry.example.com/team/service:v1.2.3", ContainerID: fmt.Sprintf("containerd://%064d", 0),
		ImageID: fmt.Sprintf("registry.example.com/team/service@sha256:%064d", 0),
	}}}
	for _, kind := range []corev1.PodConditionType{corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: kind, Status: "True", LastTransitionTime: metav1.Now()})
	}
	api.Request("PATCH", lab.Pods(unguarded)+"/model/status", map[string]any{"status": status}, w.model)
	api.Request("DELETE", lab.Pods(unguarded)+"/model?gracePeriodSeconds=0", nil, nil)
	return w
}

// ports are those of the loads.
var ports = fmt.Sprintf(`"ports": [{"port": "http"}, {"port": %d, "endPort": %d}, {"port": %[1]d, "protocol": "UDP"}]`, firstPort, lastPort)

func appSelector(app int) string { return fmt.Sprintf(`{"matchLabels": {"app": "app-%d"}}`, app) }

// addApps gives so many apps their policies.
func (w *workload) addApps(count int) {
	var g errgroup.Group
	g.SetLimit(8)
	for ; w.apps < count; w.apps++ {
		app := w.apps
		w.progress("creating policy %d", app+1)
		g.Go(func() error {
			return w.TryRequest("POST", lab.Policies(namespaceOf(app)), fmt.Sprintf(`{"metadata": {"name": "app-%d"},
				"spec": {"podSelector": %s, "ingress": [{%s,
				"from": [{"namespaceSelector": {}, "podSelector": %s}, {"namespaceSelector": {"matchLabels": {"tenth": "%d"}}}]}]}}`,
				app, appSelector(app), ports, appSelector(app+1), (app+5)%10), nil)
		})
	}
	w.Lab.Must(g.Wait())
}

// remotePlace returns the made-up node of a remote pod, and its address.
func remotePlace(i int) (node string, addr netip.Addr) {
	node, _, pods := madeUpPeer(i / podsPerPeer)
	bytes := pods.Addr().As4()
	bytes[3] += byte(2 + i%podsPerPeer)
	return node, netip.AddrFrom4(bytes)
}

// fillTo adds remote Pods, and their Nodes, until the cluster has so many Pods.
func (w *workload) fillTo(count int) {
	var pods []*corev1.Pod
	for ; w.pods < count; w.pods, w.remotePods = w.pods+1, w.remotePods+1 {
		o, named := w.model.DeepCopy(), appPod(fmt.Sprint("remote-", w.remotePods), w.remotePods%w.apps)
		node, addr := remotePlace(w.remotePods)
		o.Name, o.Namespace, o.Labels, o.ResourceVersion = named.Name, named.Namespace, named.Labels, ""
		o.UID = types.UID(fmt.Sprintf("00000000-0000-4000-8000-%012d", w.remotePods))
		o.Spec.NodeName, o.Status.PodIP, o.Status.PodIPs = node, addr.String(), []corev1.PodIP{{IP: addr.String()}}
		_, hostIP, _ := madeUpPeer(w.remotePods / podsPerPeer)
		o.Status.HostIP, o.Status.HostIPs = hostIP.String(), []corev1.HostIP{{IP: hostIP.String()}}
		pods = append(pods, o)
	}
	var g errgroup.Group
	g.SetLimit(4)
	for ; w.peers <= w.remotePods/podsPerPeer; w.peers++ {
		node := madeUpNode(w.peers)
		g.Go(func() error { return w.TryRequest("POST", "/api/v1/nodes", node, nil) })
	}
	etcd := &http.Client{Transport: &http.Transport{DialContext: w.DialContext}}
	defer etcd.CloseIdleConnections()
	for some := range slices.Chunk(pods, 100) {
		w.progress("storing the Pod %s", some[0].Name)
		g.Go(func() error { return store(etcd, some) })
	}
	w.Lab.Must(g.Wait())
	w.Lab.Within(3*lab.Patience, "the API server has read them", func() error {
		return w.TryRequest("GET", "/api/v1/pods?limit=1&fieldSelector=spec.nodeName=none", nil, nil)
	})
}

// store writes Pods straight into the lab's etcd. Through the API server each would take two requests, and all of them minutes.
func store(etcd *http.Client, pods []*corev1.Pod) error {
	var puts []any
	for _, o := range pods {
		raw, err := o.Marshal()
		if err != nil {
			return err
		}
		if raw, err = (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: "Pod"}, Raw: raw}).Marshal(); err != nil {
			return err
		}
		puts = append(puts, map[string]map[string][]byte{"requestPut": {
			"key": []byte("/registry/pods/" + o.Namespace + "/" + o.Name), "value": append([]byte("k8s\x00"), raw...),
		}})
	}
	body, err := json.Marshal(map[string]any{"success": puts})
	if err != nil {
		return err
	}
	resp, err := etcd.Post("http://127.0.0.1:2379/v3/kv/txn", "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if body, err = io.ReadAll(resp.Body); err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("etcd: %s: %s", resp.Status, body)
	}
	return err
}
