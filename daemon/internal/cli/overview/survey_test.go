package overview

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"k8s.io/client-go/rest"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/kube"
)

// standIn is an API server with nodes, and a daemon behind each pod, which has its node's name.
type standIn struct {
	nodes, pods []string
	// template is the spec of the DaemonSet's pods, if there is a DaemonSet.
	template string
	// daemon returns what a command prints, and its exit code.
	daemon   func(node string, args []string) (stdout string, code int)
	answered atomic.Int64
}

const (
	nodeIsReady = `"status": {"conditions": [{"type": "Ready", "status": "True"}]}`
	podRuns     = `{"containerStatuses": [{"name": "k3snet", "state": {"running": {}}}]}`
)

// add takes the rest of the Node's metadata, the rest of the Node, and the pod's status if it has a pod.
func (s *standIn) add(name, metadata, node, pod string) {
	s.nodes = append(s.nodes, fmt.Sprintf(`{"metadata": {"name": %q %s}, %s}`, name, metadata, node))
	if pod != "" {
		s.pods = append(s.pods, fmt.Sprintf(`{"metadata": {"name": %q}, "spec": {"nodeName": %[1]q}, "status": %s}`, name, pod))
	}
}

func (s *standIn) start(t testing.TB) *remote.Cluster {
	mux := http.NewServeMux()
	for path, items := range map[string][]string{"/api/v1/nodes": s.nodes, "/api/v1/namespaces/net/pods": s.pods} {
		list := `{"items": [` + strings.Join(items, ",") + `]}`
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, list) })
	}
	if s.template != "" {
		mux.HandleFunc(kube.DaemonSetPath("net", remote.Name), func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, `{"spec": {"template": {"spec": `+s.template+`}}}`)
		})
	}
	mux.Handle("/api/v1/namespaces/net/pods/{node}/exec", websocket.Server{
		Handshake: func(c *websocket.Config, _ *http.Request) error { c.Protocol = c.Protocol[:1]; return nil },
		Handler: func(conn *websocket.Conn) {
			stdout, code := s.daemon(conn.Request().PathValue("node"), conn.Request().URL.Query()["command"][1:])
			s.answered.Add(int64(len(stdout)))
			end := `{"status": "Success"}`
			if code != 0 {
				end = fmt.Sprintf(`{"status": "Failure", "reason": "NonZeroExitCode",
					"details": {"causes": [{"reason": "ExitCode", "message": "%d"}]}}`, code)
			}
			_ = websocket.Message.Send(conn, []byte("\x01"+stdout))
			_ = websocket.Message.Send(conn, []byte("\x03"+end))
			_ = conn.WriteClose(1000)
			_, _ = io.Copy(io.Discard, conn)
		},
	})
	server := httptest.NewTLSServer(mux)
	t.Cleanup(server.Close)
	api, err := kube.New(&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}})
	if err != nil {
		t.Fatal(err)
	}
	return &remote.Cluster{API: api, Namespace: "net"}
}

// fullStatus is a daemon's whole answer, with one peer down.
func fullStatus(peers int) string {
	list := []string{`{"name": "n2", "state": "down", "reason": "why", "routes": [{"path": "vxlan"}]}`}
	for i := range peers - 1 {
		list = append(list, fmt.Sprintf(`{"name": "p%d", "state": "ok", "routes": [{"podCIDR": "10.42.0.0/24", "path": "vxlan"}]}`, i))
	}
	return `{"version": "old", "ready": true, "conditions": [{"name": "Routes", "ok": true}], "pods": [{}, {}],
		"peers": [` + strings.Join(list, ",") + `]}`
}

func TestSurveySaysWhatItCanOfEachNode(t *testing.T) {
	s := &standIn{daemon: func(node string, args []string) (string, int) {
		switch {
		case node == "mute":
			return "", 1
		case slices.Contains(args, "--brief"):
			return "", 2
		}
		return fullStatus(3), 0
	}}
	s.add("released", "", nodeIsReady, podRuns)
	s.add("mute", "", nodeIsReady, podRuns)
	s.add("host", `, "annotations": {"k3snet.io/node": "{}"}`, nodeIsReady, "")
	s.add("flannels", `, "annotations": {"flannel.alpha.coreos.com/kube-subnet-manager": "true"}`, nodeIsReady, "")
	s.add("windows", `, "labels": {"kubernetes.io/os": "windows"}`, nodeIsReady, "")
	s.add("bare", "", nodeIsReady, "")
	s.add("off", "", `"status": {"conditions": [{"type": "Ready", "status": "Unknown", "message": "Kubelet stopped."}]}`, podRuns)
	s.add("crashing", "", nodeIsReady, `{"initContainerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}},
		"lastState": {"terminated": {"exitCode": 2, "message": "noise\nk3snet-daemon: a wrong key\n"}}}]}`)
	report, err := Survey(t.Context(), s.start(t), Scope{Patience: time.Minute, Progress: io.Discard})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	_ = report.Print(&out)
	text := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{
		"released ok 2/3 vxlan 2 old", "mute silent", "host no-pod", "as under a host install", "flannels flannel",
		"windows no-pod", "bare missing",
		"off: the Node is NotReady: Kubelet stopped fix", "crashing: k3snet's pod is not running: Init:CrashLoopBackOff: a wrong key fix",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
}

func TestNodesThatAreLeftOutAreNoProblem(t *testing.T) {
	s := &standIn{template: `{"nodeSelector": {"net": "k3snet"}}`}
	s.add("n1", `, "labels": {"net": "k3snet"}`, nodeIsReady, podRuns)
	s.add("windows", `, "labels": {"net": "k3snet", "kubernetes.io/os": "windows"}`, nodeIsReady, "")
	peers := `{"name": "windows", "state": "waiting"}`
	// They are more than an answer names.
	for i := range 40 {
		s.add(fmt.Sprint("edge", i), "", `"status": {}`, "")
		peers += fmt.Sprintf(`, {"name": "edge%d", "state": "waiting"}`, i)
	}
	for further, want := range map[string][]string{
		"": nil,
		`, {"name": "z", "state": "down", "reason": "why"}`:    {"z is unreachable from 1 of 1 peers: why"},
		`, {"name": "a", "state": "waiting", "reason": "why"}`: {"a is unreachable from 1 of 1 peers: why"},
	} {
		s.daemon = func(string, []string) (string, int) {
			short, _ := brief.Of([]byte(`{"ready": true, "peers": [` + peers + further + `]}`))
			answer, _ := json.Marshal(short)
			return string(answer), 0
		}
		c := s.start(t)
		for _, scope := range []Scope{{}, {Names: []string{"n1"}}, {Selector: "net=k3snet"}} {
			scope.Patience, scope.Progress = time.Minute, io.Discard
			report, err := Survey(t.Context(), c, scope)
			var texts []string
			for _, p := range report.Problems {
				texts = append(texts, p.Text)
			}
			if err != nil || !slices.Equal(texts, want) {
				t.Fatalf("%q, %+v: got %q, %v", further, scope, texts, err)
			}
			if all, _ := report.Nodes[0].Status.Peers(); all != len(want) {
				t.Errorf("%q: %d peers are counted", further, all)
			}
		}
	}
}

// large returns a cluster in which n2 is down. Each answer takes a while, as an exec does.
func large(t testing.TB, count int, delay time.Duration) (*standIn, *remote.Cluster) {
	short, err := brief.Of([]byte(fullStatus(count - 1)))
	if err != nil {
		t.Fatal(err)
	}
	answer, _ := json.Marshal(short)
	s := &standIn{daemon: func(string, []string) (string, int) {
		time.Sleep(delay)
		return string(answer), 0
	}}
	for i := 1; i <= count; i++ {
		s.add(fmt.Sprint("n", i), "", map[bool]string{true: nodeIsReady, false: `"status": {}`}[i != 2], podRuns)
	}
	return s, s.start(t)
}

func TestAnswersDoNotGrowWithTheCluster(t *testing.T) {
	const count = 150
	s, c := large(t, count, 0)
	report, err := Survey(t.Context(), c, Scope{Patience: time.Minute, Progress: io.Discard})
	if err != nil || len(report.Problems) != 2 || report.Problems[1].Text != "n2 is unreachable from 149 of 149 peers: why" {
		t.Errorf("got %+v, %v", report.Problems, err)
	}
	if each := s.answered.Load() / count; each > 400 {
		t.Errorf("an answer has %d bytes", each)
	}
}

func BenchmarkStatusOf1000Nodes(b *testing.B) {
	s, c := large(b, 1000, 200*time.Millisecond)
	for b.Loop() {
		report, err := Survey(b.Context(), c, Scope{Patience: time.Minute, Progress: io.Discard})
		if err != nil || len(report.Problems) != 2 || report.Print(io.Discard) != nil {
			b.Fatalf("got %+v, %v", report.Problems, err)
		}
	}
	b.ReportMetric(float64(s.answered.Load())/float64(b.N), "answer-B/op")
}
