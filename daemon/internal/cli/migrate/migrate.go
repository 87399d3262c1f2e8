// Package migrate moves a cluster from flannel's DaemonSet to k3snet's, and
// back, one node at a time.
//
// It keeps no state of its own. Two Node labels say where each node is:
// flannelLabel lets flannel's pod run there, and takeover.Key tells our daemon
// what to do. Running it again therefore resumes it.
package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/takeover"
)

// flannelLabel is required of the nodes that run flannel, not of those that do
// not, so that a node which joins later goes straight to k3snet.
const flannelLabel = "k3snet.io/flannel"

// Options are the command's flags.
type Options struct {
	DryRun, Rollback bool
	// Force accepts a flannel that may do more than migrate can see.
	Force bool
	// Nodes limits the run. Empty means all.
	Nodes []string
	// Namespace is where the caller expects k3snet. Empty means anywhere.
	Namespace string
	// Flannel is its DaemonSet as namespace/name. Empty finds it.
	Flannel string
	// Timeout bounds each wait.
	Timeout time.Duration
}

type migration struct {
	Options
	api           *kube.Client
	out           io.Writer
	flannel, ours *daemonSet
	// others are further DaemonSets that run flanneld.
	others []*daemonSet
	nodes  []kube.NodeObject
}

// Run checks the cluster and then, unless it is a dry run, moves it.
func Run(ctx context.Context, api *kube.Client, opts Options, out io.Writer) error {
	m := &migration{Options: opts, api: api, out: out}
	if err := m.find(ctx); err != nil {
		return err
	}
	settings, err := m.derive(ctx)
	if err != nil {
		return err
	}
	todo, err := m.pending(ctx)
	if err := errors.Join(err, m.checkRights(ctx), m.checkSettings(settings, todo)); err != nil {
		return fmt.Errorf("nothing was changed:\n%w", err)
	}
	m.describe(settings, todo)
	switch {
	case m.DryRun:
		m.say("Dry run: nothing was changed.")
		return nil
	case m.Rollback:
		return m.back(ctx, todo)
	}
	return m.forward(ctx, settings, todo)
}

func (m *migration) say(format string, args ...any) { terminal.Say(m.out, format, args...) }

// step is one thing that happens to a node.
type step struct {
	doing string
	run   func(ctx context.Context, node string) error
}

// each takes the nodes through the steps and stops at the first failure.
func (m *migration) each(ctx context.Context, nodes []kube.NodeObject, steps ...step) error {
	for i, n := range nodes {
		start := time.Now()
		for _, s := range steps {
			m.say("[%d/%d] %s: %s", i+1, len(nodes), n.Name, s.doing)
			if err := s.run(ctx, n.Name); err != nil {
				return fmt.Errorf("stopped at node %s, %s: %w\n"+
					"Run migrate again to go on to k3snet, or migrate --rollback to go on to flannel", n.Name, s.doing, err)
			}
		}
		m.say("[%d/%d] %s: done in %s", i+1, len(nodes), n.Name, time.Since(start).Round(100*time.Millisecond))
	}
	return nil
}

func (m *migration) forward(ctx context.Context, s *settings, todo []kube.NodeObject) error {
	if len(todo) == 0 {
		m.say("Nothing to do: k3snet has these nodes.")
		return nil
	}
	if err := m.configure(ctx, s); err != nil {
		return err
	}
	if err := m.askDaemons(ctx, s, todo); err != nil {
		return fmt.Errorf("flannel was not stopped on any further node:\n%w", err)
	}
	if err := m.fence(ctx); err != nil {
		return err
	}
	err := m.each(ctx, todo,
		step{"stopping flannel", func(ctx context.Context, node string) error {
			if err := m.label(ctx, node, flannelLabel, ""); err != nil {
				return err
			}
			return m.awaitStopped(ctx, node)
		}},
		step{"taking over", func(ctx context.Context, node string) error {
			return m.ask(ctx, node, takeover.Take, takeover.Done)
		}},
		step{"verifying", m.verify},
	)
	if err == nil {
		m.say("k3snet has taken over %s. Keep DaemonSet %s for as long as you may want to roll back.", count(len(todo)), m.flannel)
	}
	return err
}

// askDaemons has every daemon compare its settings with what flannel set up on
// its node, before flannel is stopped on any.
func (m *migration) askDaemons(ctx context.Context, s *settings, todo []kube.NodeObject) error {
	m.say("Asking the daemon on each node whether it can take over.")
	errs := make([]error, len(todo))
	var group errgroup.Group
	group.SetLimit(16)
	for i, n := range todo {
		group.Go(func() error {
			if err := m.askDaemon(ctx, s, n); err != nil {
				errs[i] = fmt.Errorf("node %s: %w", n.Name, err)
			}
			return nil
		})
	}
	return errors.Join(append(errs, group.Wait())...)
}

func (m *migration) askDaemon(ctx context.Context, s *settings, n kube.NodeObject) error {
	if pins := addressPins(n, s.merged); len(pins) > 0 {
		if err := m.patchNode(ctx, n.Name, object{"annotations": pins}); err != nil {
			return err
		}
	}
	if err := m.refresh(ctx, n.Name); err != nil {
		return err
	}
	if r := requested(n); r == takeover.Take || r == takeover.Rollback {
		return nil // part-way already, and another request would interrupt it
	}
	// An answer left by an interrupted run may be that of older settings.
	if err := m.ask(ctx, n.Name, takeover.None, ""); err != nil {
		return err
	}
	err := m.ask(ctx, n.Name, takeover.Check, takeover.Done)
	return errors.Join(err, m.label(ctx, n.Name, takeover.Key, ""))
}

func (m *migration) back(ctx context.Context, todo []kube.NodeObject) error {
	err := m.each(ctx, todo,
		step{"releasing the tunnel and routes", func(ctx context.Context, node string) error {
			return m.ask(ctx, node, takeover.Rollback, takeover.Released, takeover.Done)
		}},
		step{"starting flannel", func(ctx context.Context, node string) error {
			if err := m.label(ctx, node, flannelLabel, "true"); err != nil {
				return err
			}
			return m.awaitReady(ctx, node, m.flannels()...)
		}},
		step{"handing over the pods", func(ctx context.Context, node string) error {
			return m.ask(ctx, node, takeover.Rollback, takeover.Done)
		}},
		step{"verifying", func(ctx context.Context, node string) error {
			if err := m.verify(ctx, node); err != nil {
				return err
			}
			return m.ask(ctx, node, takeover.None, "")
		}},
	)
	if err != nil {
		return err
	}
	if len(m.Nodes) > 0 {
		m.say("flannel has these nodes. Run migrate --rollback without --node to restore DaemonSet %s.", m.flannel)
		return nil
	}
	if err := m.unfence(ctx); err != nil {
		return err
	}
	m.say("flannel has every node. Keep the k3snet plugin on the nodes until the pods that it started are gone.")
	return nil
}

// ask sets a node's request and waits for one of the stages.
func (m *migration) ask(ctx context.Context, node string, request takeover.Request, stages ...takeover.Stage) error {
	if err := m.label(ctx, node, takeover.Key, string(request)); err != nil {
		return err
	}
	return m.awaitNode(ctx, node, func(n kube.NodeObject) error {
		switch a := takeover.Answered(n.Annotations); {
		case a.Request != request:
			return fmt.Errorf("the daemon has not answered label %s; see the log of its pod", takeover.Key)
		case slices.Contains(stages, a.Stage):
			return nil
		case a.Stage == takeover.Refused:
			return kube.Final{Err: errors.New(a.Detail)}
		default:
			return errors.New(cmp.Or(a.Detail, "the daemon is still at work"))
		}
	})
}

// verify waits until the node can run pods and our daemon finds nothing wrong.
func (m *migration) verify(ctx context.Context, node string) error {
	if err := m.awaitReady(ctx, node, m.ours); err != nil {
		return err
	}
	return m.awaitNode(ctx, node, checkReady)
}

func requested(n kube.NodeObject) takeover.Request {
	r, _ := takeover.Requested(n.Labels) // the daemon takes an unknown value as none, too
	return r
}

func count(nodes int) string {
	if nodes == 1 {
		return "1 node"
	}
	return fmt.Sprintf("%d nodes", nodes)
}
