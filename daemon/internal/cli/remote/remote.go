// Package remote runs k3snet-daemon's commands on the nodes, in the daemons'
// pods, through the API. Only the kubectl plugin links it.
package remote

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	protocols "k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// Name is that of the DaemonSet, of its ConfigMap and of the daemon's container.
const Name = "k3snet"

const (
	// atOnce bounds the sessions that the API server has to carry.
	atOnce = 64
	// runTimeout holds for a Run whose context has no deadline.
	runTimeout = time.Minute
)

// Why a node cannot be asked. They come wrapped, with the details.
var (
	ErrNoPod      = errors.New("no pod of k3snet is on this node")
	ErrNotRunning = errors.New("k3snet's pod is not running")
	ErrMayNotExec = errors.New("you may not exec in k3snet's pods")
	// ErrTooOld is a daemon's exit code 2: it does not know the command, or a flag.
	// So check a user's arguments before sending them.
	ErrTooOld = errors.New("the daemon on this node is too old for this command")
)

// ExitError is a command's own failure.
type ExitError struct {
	Code int
	// Message is what it wrote to stderr, without the program's name.
	Message string
}

func (e *ExitError) Error() string {
	if e.Message == "" {
		return fmt.Sprintf("k3snet-daemon exited with %d", e.Code)
	}
	return e.Message
}

// Cluster is an installation. It is safe for concurrent use.
type Cluster struct {
	API *kube.Client
	// Namespace is the DaemonSet's.
	Namespace string

	mu   sync.Mutex
	pods map[string]kube.Pod
}

// Pods returns the daemons' pods by node. They are listed once, and again after Forget.
func (c *Cluster) Pods(ctx context.Context) (map[string]kube.Pod, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pods != nil {
		return c.pods, nil
	}
	list, err := kube.List[kube.Pod](ctx, c.API, kube.Path(c.Namespace, "pods"), kube.Labelled("app.kubernetes.io/name="+Name))
	if err != nil {
		return nil, fmt.Errorf("listing k3snet's pods: %w", err)
	}
	c.pods = map[string]kube.Pod{}
	for _, pod := range list {
		// In a rollout a node may have two.
		if other, taken := c.pods[pod.Spec.NodeName]; pod.Spec.NodeName != "" && (!taken || other.Deleting() || other.Ended()) {
			c.pods[pod.Spec.NodeName] = pod
		}
	}
	return c.pods, nil
}

// Forget makes the next call list the pods again.
func (c *Cluster) Forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pods = nil
}

// Run runs "k3snet-daemon args..." on a node and returns its stdout, also beside an *ExitError.
func (c *Cluster) Run(ctx context.Context, node string, args ...string) ([]byte, error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, runTimeout)
		defer cancel()
	}
	var stdout bytes.Buffer
	err := c.Stream(ctx, node, &stdout, args...)
	return stdout.Bytes(), err
}

// Stream is Run with stdout passed on as it comes, until the command or ctx ends.
// Nothing is written to w after it returns. The runtime does not stop a command
// whose caller has gone, so one that runs on must end by itself.
func (c *Cluster) Stream(ctx context.Context, node string, w io.Writer, args ...string) error {
	return c.converse(ctx, node, nil, w, args...)
}

// converse is Stream with an input, unless that is nil.
func (c *Cluster) converse(ctx context.Context, node string, stdin io.Reader, w io.Writer, args ...string) error {
	pod, err := c.runningPod(ctx, node)
	if err != nil {
		return err
	}
	query := url.Values{"container": {Name}, "stdout": {"true"}, "stderr": {"true"}, "command": append([]string{"k3snet-daemon"}, args...)}
	if stdin != nil {
		query.Set("stdin", "true")
	}
	address := c.API.URL(kube.Path(c.Namespace, "pods", pod.Name, "exec") + "?" + query.Encode())
	// Servers before 1.30 speak version 4, which differs only for stdin.
	executor, err := remotecommand.NewWebSocketExecutorForProtocols(c.API.Config(), http.MethodGet, address,
		protocols.StreamProtocolV5Name, protocols.StreamProtocolV4Name)
	if err != nil {
		return err
	}
	// The library heeds no cancellation while it connects, and writes on after one.
	var message strings.Builder
	stdout, stderr := &gate{w: w}, &gate{w: &message}
	done := make(chan error, 1)
	go func() {
		done <- executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: stderr})
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	stdout.shut()
	stderr.shut()
	return classify(err, strings.TrimPrefix(strings.TrimSpace(message.String()), "k3snet-daemon: "))
}

func (c *Cluster) runningPod(ctx context.Context, node string) (kube.Pod, error) {
	pods, err := c.Pods(ctx)
	if err != nil {
		return kube.Pod{}, err
	}
	pod, found := pods[node]
	if !found {
		return pod, ErrNoPod
	}
	runs := func(s kube.ContainerStatus) bool { return s.Name == Name && s.State.Running != nil }
	if !slices.ContainsFunc(pod.Status.ContainerStatuses, runs) {
		return pod, fmt.Errorf("%w: %s", ErrNotRunning, obstacle(pod))
	}
	return pod, nil
}

// obstacle says what keeps a pod from running, under the name that kubectl shows, with its last words.
func obstacle(pod kube.Pod) string {
	for i, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		prefix := ""
		if i < len(pod.Status.InitContainerStatuses) {
			prefix = "Init:"
		}
		now, last := s.State, s.LastState.Terminated
		switch {
		case now.Terminated != nil && now.Terminated.ExitCode != 0:
			return prefix + now.Terminated.Reason + ": " + lastLine(now.Terminated.Message)
		case now.Waiting != nil && last != nil && last.ExitCode != 0:
			return prefix + now.Waiting.Reason + ": " + lastLine(last.Message)
		case now.Running != nil && last != nil && last.ExitCode != 0:
			return prefix + last.Reason + ": " + lastLine(last.Message)
		case now.Waiting != nil:
			return strings.TrimSuffix(prefix+now.Waiting.Reason+": "+now.Waiting.Message, ": ")
		}
	}
	return strings.TrimSpace(pod.Status.Phase + " " + pod.Status.Message)
}

// lastLine returns the program's error, from the end of its log.
func lastLine(log string) string {
	const program = "k3snet-daemon: "
	log = strings.TrimSpace(log)
	if i := strings.LastIndex(log, program); i >= 0 {
		return log[i+len(program):]
	}
	return log[strings.LastIndexByte(log, '\n')+1:]
}

// noKubelet matches the API server's words for a kubelet that takes no connection.
var noKubelet = regexp.MustCompile(`error sending request: .*: dial tcp (\S+): (?:connect: )?(.+)`)

func classify(err error, stderr string) error {
	if exit, ok := errors.AsType[exec.CodeExitError](err); ok {
		if exit.Code == 2 {
			return fmt.Errorf("%w (%s)", ErrTooOld, stderr)
		}
		return &ExitError{Code: exit.Code, Message: stderr}
	}
	if upgrade, ok := errors.AsType[*httpstream.UpgradeFailureError](err); ok {
		err = upgrade.Cause
	}
	if apierrors.IsForbidden(err) {
		return fmt.Errorf("%w: %w", ErrMayNotExec, err)
	}
	if found := noKubelet.FindStringSubmatch(fmt.Sprint(err)); found != nil {
		return fmt.Errorf("the API server cannot reach the kubelet at %s (%s); open that port in the node's firewall, or start the kubelet",
			found[1], found[2])
	}
	return err
}

// gate passes writes on until it is shut.
type gate struct {
	mu sync.Mutex
	w  io.Writer
}

func (g *gate) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.w.Write(p)
}

func (g *gate) shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.w = io.Discard
}

// Each calls ask for every node, a bounded number at once, and returns the answers in the nodes' order.
func Each[Node, Answer any](nodes []Node, ask func(Node) Answer) []Answer {
	answers := make([]Answer, len(nodes))
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i, node := range nodes {
		group.Go(func() error {
			answers[i] = ask(node)
			return nil
		})
	}
	_ = group.Wait()
	return answers
}
