package kube

import (
	"context"
	"net/http"
	"slices"
	"time"
)

// Disown gives up the claim that the server records on each field that k3snet
// has written in an object. Helm 4 and other server-side appliers refuse to
// change a field that someone else has a claim on.
func (c *Client) Disown(ctx context.Context, path string) error {
	return Await(ctx, requestTimeout, 100*time.Millisecond, func() error {
		var o struct {
			Metadata struct {
				ResourceVersion string   `json:"resourceVersion"`
				ManagedFields   []Object `json:"managedFields"`
			} `json:"metadata"`
		}
		err := c.Get(ctx, path, &o)
		if err == nil {
			o.Metadata.ManagedFields = slices.DeleteFunc(o.Metadata.ManagedFields, func(claim Object) bool { return claim["manager"] == userAgent })
			err = c.Patch(ctx, path, MergePatch, o, nil)
		}
		if err != nil && Code(err) != http.StatusConflict {
			return Final{err}
		}
		return err
	})
}
