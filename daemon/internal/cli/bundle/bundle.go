// Package bundle is "kubectl k3snet bundle": one archive with all that a report
// of a fault needs. It reads no Secret, no ConfigMap and no pod's arguments or
// environment, and of a Node's annotations only the pod network's.
package bundle

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/checkup"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/version"
)

const folder = "k3snet-bundle"

// Contents says what went into an archive.
type Contents struct {
	Nodes int `json:"nodes"`
	Files int `json:"files"`
	// Missing says what could not be had, and why.
	Missing []string `json:"missing"`
}

type collector struct {
	cluster *remote.Cluster
	scope   overview.Scope

	mu       sync.Mutex
	archive  *tar.Writer
	err      error
	contents Contents
}

// Write writes a gzipped tar archive. What a node does not give is listed as missing, and is no error.
func Write(ctx context.Context, c *remote.Cluster, scope overview.Scope, w io.Writer) (Contents, error) {
	survey, err := overview.Survey(ctx, c, scope)
	if err != nil {
		return Contents{}, err
	}
	findings, err := checkup.Run(ctx, c, scope, survey)
	if err != nil {
		return Contents{}, err
	}
	pods, err := c.Pods(ctx)
	if err != nil {
		return Contents{}, err
	}
	compressed := gzip.NewWriter(w)
	b := &collector{cluster: c, scope: scope, archive: tar.NewWriter(compressed)}
	b.contents = Contents{Nodes: len(survey.Nodes), Missing: []string{}}
	b.add("version.txt", []byte("kubectl k3snet "+version.String()+"\n"), nil)
	b.addReport("status", survey, survey.Print)
	b.addReport("doctor", findings, findings.Print)
	events, err := kube.List[struct {
		LastTimestamp, Type, Reason, Message string
		InvolvedObject                       struct{ Name string }
	}](ctx, c.API, kube.Path("default", "events"), url.Values{"fieldSelector": {"source=k3snet"}})
	b.addJSON("events.json", events, err)

	progress := terminal.StartProgress(scope.Progress, "Collecting from the nodes", len(survey.Nodes))
	defer progress.End()
	remote.Each(survey.Nodes, func(n overview.Node) bool {
		defer progress.Step()
		b.addNode(ctx, n, pods[n.Name], findings.ByNode[n.Name])
		return true
	})
	slices.Sort(b.contents.Missing)
	if len(b.contents.Missing) > 0 {
		b.add("missing.txt", []byte(strings.Join(b.contents.Missing, "\n")+"\n"), nil)
	}
	return b.contents, errors.Join(context.Cause(ctx), b.err, b.archive.Close(), compressed.Close())
}

var (
	networkAnnotation = regexp.MustCompile(`^(k3snet\.io|flannel\.alpha\.coreos\.com)/`)
	// plainName admits no path: the names come from the nodes.
	plainName = regexp.MustCompile(`^\w[\w.-]*$`)
)

func (b *collector) addNode(ctx context.Context, n overview.Node, pod kube.Pod, diagnosis []byte) {
	in := func(file string) string { return path.Join("nodes", n.Name, file) }
	var object struct {
		kube.NodeObject
		Spec struct{ PodCIDRs []string }
	}
	err := b.cluster.API.Get(ctx, kube.NodePath(n.Name), &object)
	maps.DeleteFunc(object.Annotations, func(key, _ string) bool { return !networkAnnotation.MatchString(key) })
	b.addJSON(in("node.json"), object, err)

	if pod.Name != "" {
		b.addJSON(in("pod.json"), pod.Status, nil)
	}
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if n.State == overview.Down {
			break
		}
		if s.State.Waiting == nil || s.LastState.Terminated != nil {
			log, err := b.log(ctx, pod.Name, s.Name, false)
			b.add(in(s.Name+".log"), log, err)
		}
		if s.LastState.Terminated != nil {
			log, err := b.log(ctx, pod.Name, s.Name, true)
			b.add(in(s.Name+".previous.log"), log, err)
		}
	}
	if n.Status == nil {
		b.add(in(""), nil, errors.New(n.Note))
		return
	}
	if diagnosis != nil {
		b.add(in("doctor.json"), diagnosis, nil)
	}
	answer, err := b.scope.Run(ctx, b.cluster, n.Name, "status", "--output=json")
	b.add(in("status.json"), answer, err)

	var files map[string]string
	if answer, err = b.scope.Run(ctx, b.cluster, n.Name, "dump"); err == nil {
		err = json.Unmarshal(answer, &files)
	}
	if err != nil {
		b.add(in("")+": links, routes, rules and settings", nil, err)
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if plainName.MatchString(name) {
			b.add(in(name), []byte(files[name]), nil)
		}
	}
}

func (b *collector) log(ctx context.Context, pod, container string, previous bool) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, b.scope.Patience)
	defer cancel()
	query := url.Values{"container": {container}, "tailLines": {"10000"}, "previous": {fmt.Sprint(previous)}}
	body, err := b.cluster.API.Stream(ctx, kube.Path(b.cluster.Namespace, "pods", pod, "log")+"?"+query.Encode(), "*/*")
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	return io.ReadAll(body)
}

func (b *collector) addReport(name string, report any, asText func(io.Writer) error) {
	var text bytes.Buffer
	err := asText(&text)
	b.add(name+".txt", text.Bytes(), err)
	b.addJSON(name+".json", report, nil)
}

func (b *collector) addJSON(name string, value any, unread error) {
	text, err := json.MarshalIndent(value, "", "  ")
	b.add(name, append(text, '\n'), errors.Join(unread, err))
}

// add writes a file, or with an error notes that it is missing.
func (b *collector) add(name string, data []byte, unread error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if unread != nil {
		b.contents.Missing = append(b.contents.Missing, name+": "+unread.Error())
		return
	}
	if b.err == nil {
		b.err = b.archive.WriteHeader(&tar.Header{Name: path.Join(folder, name), Mode: 0o644, Size: int64(len(data)), ModTime: time.Now()})
	}
	if b.err == nil {
		_, b.err = b.archive.Write(data)
	}
	b.contents.Files++
}
