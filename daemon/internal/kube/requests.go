package kube

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"strings"
	"time"
)

// List returns the whole collection at path, a page at a time. selectors may be nil.
func List[T any](ctx context.Context, c *Client, path string, selectors url.Values) ([]T, error) {
	var all []T
	query := url.Values{"limit": {"500"}}
	maps.Copy(query, selectors)
	for {
		var page struct {
			Metadata struct{ Continue string }
			Items    []T
		}
		if err := c.Get(ctx, path+"?"+query.Encode(), &page); err != nil {
			return nil, err
		}
		all = append(all, page.Items...)
		if page.Metadata.Continue == "" {
			return all, nil
		}
		query.Set("continue", page.Metadata.Continue)
	}
}

// Labelled selects the objects of a List by their labels.
func Labelled(selector string) url.Values { return url.Values{"labelSelector": {selector}} }

// Right is permission for a verb on a resource, such as "pods/log". With no
// Namespace it is cluster-wide, and with no Name it is for every object.
type Right struct{ Verb, Group, Resource, Namespace, Name string }

// Lacks returns those of the rights that the client's credentials do not have.
// After an error it returns those found so far.
func (c *Client) Lacks(ctx context.Context, rights ...Right) (missing []Right, _ error) {
	for _, r := range rights {
		resource, subresource, _ := strings.Cut(r.Resource, "/")
		review := Object{"spec": Object{"resourceAttributes": Object{
			"verb": r.Verb, "group": r.Group, "resource": resource, "subresource": subresource, "namespace": r.Namespace, "name": r.Name,
		}}}
		var answer struct{ Status struct{ Allowed bool } }
		if err := c.Create(ctx, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review, &answer); err != nil {
			return missing, err
		}
		if !answer.Status.Allowed {
			missing = append(missing, r)
		}
	}
	return missing, nil
}

// Final holds an error that ends an Await at once.
type Final struct{ Err error }

func (f Final) Error() string { return f.Err.Error() }

// Await calls check until it returns nil, and at the timeout wraps its last
// error. Failed requests are tried again too: the API server may be reached
// through the very network that is being changed.
func Await(ctx context.Context, timeout, interval time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for {
		err := check()
		if final, ok := errors.AsType[Final](err); ok || err == nil {
			return final.Err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %s: %w", timeout, err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(interval):
		}
	}
}
