package migrate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/daemon/internal/kube"
)

type object = map[string]any

const pollInterval = 200 * time.Millisecond

// refusal ends a wait at once.
type refusal string

func (r refusal) Error() string { return string(r) }

// await polls until check has nothing left to wait for. It rides out an API
// server that is away, since stopping would leave a node with no daemon in
// charge.
func (m *migration) await(ctx context.Context, check func() (waitingFor string, err error)) error {
	deadline := time.Now().Add(m.Timeout)
	for {
		waitingFor, err := check()
		_, refused := errors.AsType[refusal](err)
		code := kube.Code(err)
		switch {
		case err == nil && waitingFor == "":
			return nil
		case refused, code/100 == 4 && code != http.StatusTooManyRequests && code != http.StatusConflict:
			return err
		case err != nil:
			waitingFor = err.Error()
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %s: %s", m.Timeout, waitingFor)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
		}
	}
}

func (m *migration) patch(ctx context.Context, path string, patch object, out any) error {
	return m.await(ctx, func() (string, error) { return "", m.api.Patch(ctx, path, kube.MergePatch, patch, out) })
}

func nodePath(name string) string { return "/api/v1/nodes/" + url.PathEscape(name) }

func (m *migration) node(ctx context.Context, name string) (*corev1.Node, error) {
	var n corev1.Node
	return &n, m.api.Get(ctx, nodePath(name), &n)
}

func (m *migration) listNodes(ctx context.Context) ([]corev1.Node, error) {
	var list corev1.NodeList
	err := m.api.Get(ctx, "/api/v1/nodes", &list)
	return list.Items, err
}

func (m *migration) patchNode(ctx context.Context, name string, metadata object) error {
	return m.patch(ctx, nodePath(name), object{"metadata": metadata}, nil)
}

// label sets a Node's label, or removes it if value is empty.
func (m *migration) label(ctx context.Context, node, key, value string) error {
	var v any
	if value != "" {
		v = value
	}
	return m.patchNode(ctx, node, object{"labels": object{key: v}})
}

// unready says why a node cannot run pods, or nothing.
func unready(n *corev1.Node) string {
	why := "the Node has never been Ready"
	for _, c := range n.Status.Conditions {
		switch {
		case c.Type == corev1.NodeNetworkUnavailable && c.Status == corev1.ConditionTrue:
			return "the Node's network is unavailable: " + c.Message
		case c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue:
			why = ""
		case c.Type == corev1.NodeReady:
			why = "the Node is not Ready: " + c.Message
		}
	}
	return why
}
