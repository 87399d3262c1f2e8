// Package daemon is k3snet's per-node agent. It follows the cluster's Nodes and
// keeps the node's tunnels, routes, rules and CNI configuration as they should
// be.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/dataplane/routing"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/pkg/config"
	"k3snet.io/k3snet/pkg/podnet"
)

type daemon struct {
	cfg *config.Config
	// client is nil with a nodes file.
	client   *kube.Client
	store    *cluster.Store
	links    *netlink.Handle
	conn     *rtnl.Conn
	router   *routing.Router
	firewall *firewall.Firewall
	prober   *probe.Prober
	conflist []byte

	accelerator accelerator

	queue      *queue
	conditions status.Conditions
	repairs    repairs
	metrics    *metrics
	tasks      sync.WaitGroup

	// What other goroutines see of the loop.
	shown     atomic.Pointer[snapshot]
	ready     atomic.Bool
	busySince atomic.Pointer[time.Time]

	// The rest belongs to the loop.
	name string
	// self outlives its Node object, so that repair goes on without it.
	self *plan.Node
	host plan.Host
	key  string
	// plan is the last one that could be made.
	plan   *plan.Plan
	routed routing.Result
	// failed is the work to try again.
	failed work
	// withheld is set while no pod may start although the plan stands.
	withheld  bool
	podNode   podnet.Node
	publisher publisher
	handover  handover
	events    map[string]time.Time
}

// snapshot is the outcome of a pass.
type snapshot struct {
	name      string
	plan      *plan.Plan
	routed    routing.Result
	devices   map[string]routing.Device
	userspace bool
	podNode   podnet.Node
	// watched are the links whose changes concern more than the pods.
	watched map[int32]bool
	// released is set, with no plan, once the node is being handed to flannel.
	released bool
}

// Run serves the node until ctx ends, and then leaves everything in place, so
// that traffic flows while the daemon is down. It returns an error only for
// what waiting cannot mend; other faults become health conditions.
func Run(ctx context.Context, cfg config.Config) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	d := &daemon{cfg: &cfg, queue: newQueue(), events: map[string]time.Time{}}
	d.shown.Store(&snapshot{})
	d.accelerator.wake = make(chan struct{}, 1)
	d.metrics = newMetrics(d)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	if cfg.Mode == config.ModeDisabled {
		slog.Info("the mode is disabled, so this node is left as it is")
		d.becomeReady()
		if err := d.listen(ctx); err != nil {
			return err
		}
		<-ctx.Done()
		return nil
	}

	defer d.close()
	source, err := d.open(ctx)
	if err != nil {
		return err
	}
	lock, err := nodefiles.Lock()
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	defer d.tasks.Wait()
	defer cancel(nil)

	if err := errors.Join(d.listen(ctx), status.ListenSocket(ctx, d.socketHandler()), d.watchKernel(ctx, cancel)); err != nil {
		return err
	}
	d.tasks.Go(func() { d.prober.Run(ctx) })
	d.tasks.Go(func() { d.accelerate(ctx) })
	if !d.identify(ctx) {
		return nil
	}
	if source == nil {
		source = cluster.NewAPI(d.client, d.store, d.name, cfg.AnnotationPrefix)
	}
	d.tasks.Go(func() { source.Follow(ctx) })
	if err := d.loop(ctx); err != nil {
		return err
	}
	if failed, ok := errors.AsType[watchError](context.Cause(ctx)); ok {
		return failed
	}
	return nil
}

// nodeSource is the API or the nodes file.
type nodeSource interface {
	Follow(context.Context)
}

// open checks all that can be checked before anything is touched. It returns
// the source of Nodes if that is a file.
func (d *daemon) open(ctx context.Context) (source nodeSource, err error) {
	cfg := d.cfg
	d.store = cluster.NewStore(func() { d.queue.now(replan) })
	d.prober = probe.New(d.probed)
	if cfg.Node.NodesFile == "" {
		d.client, err = kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL)
	} else if d.name, err = cluster.OwnName(ctx, nil, cfg.Node); err == nil {
		file := cluster.NewFile(cfg.Node.NodesFile, d.store, d.name)
		source, err = file, file.Load(ctx)
	}
	if err != nil {
		return nil, err
	}
	if d.conflist, err = nodefiles.Conflist(cfg.CNI); err != nil {
		return nil, err
	}
	if !hasNetAdmin() {
		return nil, errors.New("the daemon needs the capabilities NET_ADMIN and NET_RAW; run it as root")
	}
	if d.links, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return nil, fmt.Errorf("opening a netlink socket: %w", err)
	}
	if d.conn, err = rtnl.Dial(); err != nil {
		return nil, err
	}
	d.router = routing.New(cfg, d.links, d.conn, d.repairs.note)
	if err := d.router.LoadPresharedKey(); err != nil {
		return nil, err
	}
	d.firewall, err = firewall.New(cfg, d.repairs.note)
	return source, err
}

func hasNetAdmin() bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	return err != nil || data[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}

func (d *daemon) close() {
	if d.firewall != nil {
		d.firewall.Close()
	}
	if d.router != nil {
		d.router.Close()
	}
	if d.conn != nil {
		d.conn.Close()
	}
	if d.links != nil {
		d.links.Close()
	}
}

// identify finds this node's name, which may take the API. It reports false if
// ctx ended first.
func (d *daemon) identify(ctx context.Context) bool {
	for d.name == "" {
		var err error
		if d.name, err = cluster.OwnName(ctx, d.client, d.cfg.Node); err == nil {
			break
		}
		d.report(status.PodCIDR, err, unready, "Set NODE_NAME or --hostname-override, so that no Pod has to be looked up")
		select {
		case <-ctx.Done():
			return false
		case <-time.After(time.Second):
		}
	}
	slog.Info("starting", "version", version.String(), "node", d.name, "backend", d.cfg.Backend, "firewall", d.firewall.Mode())
	return true
}

func (d *daemon) apiServer() netip.Addr {
	if d.client == nil {
		return netip.Addr{}
	}
	a, _ := netip.ParseAddr(d.client.Host())
	return a
}

// probed takes in a round of probes.
func (d *daemon) probed(c probe.Change) {
	if c.Proven {
		d.queue.now(replan)
	}
	if c.Verdicts {
		d.queue.now(reportPeers)
	}
	// WireGuard's peers and ipsets change without any notification. Nothing else
	// is read again: in a large cluster, some peer is always failing.
	if c.Fault && d.cfg.Backend == config.BackendWireGuard {
		d.queue.repair(checkRoutes)
	}
	if c.Fault && d.firewall.Mode() == config.FirewallIPTables {
		d.queue.repair(checkRules)
	}
}
