// Package serve is the daemon's presence on the node: its lock, its socket, and
// the endpoints for health and metrics.
package serve

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Server is a part, so that what it has in the run directory is repaired too.
type Server struct {
	Config *config.Config
	Health *status.Health
	// Loop must be set before it runs. It stays nil in mode disabled.
	Loop *loop.Loop

	lock        *Lock
	closeSocket context.CancelFunc
	notified    bool
}

// Watch claims the node and starts to answer.
func (s *Server) Watch(ctx context.Context, _ loop.Events) (err error) {
	s.lock, err = TakeLock()
	if err != nil {
		return err
	}
	return errors.Join(s.listen(ctx), s.openSocket(ctx))
}

// Idle answers as a daemon that is ready and does nothing, until ctx ends.
func (s *Server) Idle(ctx context.Context) error {
	if err := s.listen(ctx); err != nil {
		return err
	}
	notifySystemd()
	<-ctx.Done()
	return nil
}

func (s *Server) openSocket(ctx context.Context) error {
	if s.closeSocket != nil {
		s.closeSocket()
	}
	ctx, s.closeSocket = context.WithCancel(ctx)
	return listenSocket(ctx, s.socketHandler())
}

// Apply is polled.
func (s *Server) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if p.Gate.Started && !s.notified {
		s.notified = true
		notifySystemd()
	}
	if !audit {
		return o
	}
	var fight error
	if kinds := s.Health.Repairs.Fights(); len(kinds) > 0 {
		fight = fmt.Errorf("another program keeps changing what k3snet sets up: %v", kinds)
	}
	o.Found(status.Interference, fight, loop.Degraded, "Look for another pod network, a network manager or a firewall manager on this node, "+
		"and keep it off k3snet's links and rules. For annotations, look for a second host with this node's name")

	if s.lock.file.Current() && files.Exists(layout.Socket) {
		return o
	}
	var err error
	if !s.lock.file.Current() {
		err = s.lock.lockFile()
	}
	if err == nil {
		err = s.openSocket(ctx)
	}
	switch {
	case err == nil:
		o.RepairedIf(true, "file")
	case errors.Is(err, ErrLocked), errors.Is(err, os.ErrNotExist) && files.Exists(layout.RunDir):
		// A container's mount of a directory that was deleted takes no new file.
		o.Fatal = fmt.Errorf("%s was removed and cannot be claimed again, so the daemon ends to be started anew: %w", layout.RunDir, err)
	default:
		slog.Warn("cannot put the daemon's lock and socket back", "error", err)
	}
	return o
}

// notifySystemd tells a unit of Type=notify that the daemon has started.
func notifySystemd() {
	if socket := os.Getenv("NOTIFY_SOCKET"); socket != "" {
		if c, err := net.Dial("unixgram", socket); err == nil {
			_, _ = c.Write([]byte("READY=1"))
			_ = c.Close()
		}
	}
}

// Stop frees the node.
func (s *Server) Stop() {
	if s.lock != nil {
		s.lock.Release()
	}
}

// Owned lists what is left of the run directory once the other parts have gone.
func (*Server) Owned(context.Context) ([]kernel.Item, error) {
	// The lock is there because the caller has taken it, and the pods list node.json.
	rest := kernel.Item{Remove: func() error { return errors.Join(files.Remove(layout.DaemonLock), files.Remove(layout.NodeFile)) }}
	return append(files.FileItem(layout.Socket), rest, files.EmptyDir(layout.RunDir)), nil
}
