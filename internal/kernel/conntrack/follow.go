package conntrack

import (
	"context"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Follower learns of new connections. The kernel announces them only while someone listens.
type Follower struct{ listener *kernel.Listener }

// Follow returns one in which they queue up from now on.
func Follow() (Follower, error) {
	listener, err := kernel.Listen(unix.NETLINK_NETFILTER, unix.NFNLGRP_CONNTRACK_NEW)
	return Follower{listener}, err
}

// Run calls see for each new flow, and lost when some were missed, until ctx ends.
func (f Follower) Run(ctx context.Context, see func(Flow), lost func()) error {
	return f.listener.Run(ctx, func(m kernel.Message) { see(parseFlow(m.Data)) }, lost)
}
