package migrate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
)

type object = kube.Object

const pollInterval = 200 * time.Millisecond

// await is kube.Await, but gives up at once on a request that the API server
// finds wrong.
func (m *migration) await(ctx context.Context, check func() error) error {
	return kube.Await(ctx, m.Timeout, pollInterval, func() error {
		err := check()
		if code := kube.Code(err); code/100 == 4 && code != http.StatusTooManyRequests && code != http.StatusConflict {
			return kube.Final{Err: err}
		}
		return err
	})
}

// awaitNode is await for a check of the Node.
func (m *migration) awaitNode(ctx context.Context, name string, check func(kube.NodeObject) error) error {
	return m.await(ctx, func() error {
		var n kube.NodeObject
		if err := m.api.Get(ctx, kube.NodePath(name), &n); err != nil {
			return err
		}
		return check(n)
	})
}

// patch rides out an API server that is away, since stopping could leave a node
// with no daemon in charge.
func (m *migration) patch(ctx context.Context, path string, patch object, out any) error {
	return m.await(ctx, func() error { return m.api.Patch(ctx, path, kube.MergePatch, patch, out) })
}

func (m *migration) listNodes(ctx context.Context) ([]kube.NodeObject, error) {
	return kube.List[kube.NodeObject](ctx, m.api, kube.NodesPath, nil)
}

func (m *migration) patchNode(ctx context.Context, name string, metadata object) error {
	return m.patch(ctx, kube.NodePath(name), object{"metadata": metadata}, nil)
}

// label sets a Node's label, or removes it if value is empty.
func (m *migration) label(ctx context.Context, node, key, value string) error {
	var v any
	if value != "" {
		v = value
	}
	return m.patchNode(ctx, node, object{"labels": object{key: v}})
}

// checkReady says why a node cannot run pods.
func checkReady(n kube.NodeObject) error {
	err := errors.New("the Node has never been Ready")
	for _, c := range n.Status.Conditions {
		switch {
		case c.Type == "NetworkUnavailable" && c.Status == "True":
			return fmt.Errorf("the Node's network is unavailable: %s", c.Message)
		case c.Type == "Ready" && c.Status == "True":
			err = nil
		case c.Type == "Ready":
			err = fmt.Errorf("the Node is not Ready: %s", c.Message)
		}
	}
	return err
}
