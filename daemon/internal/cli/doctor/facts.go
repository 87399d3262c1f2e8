package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/pkg/config"
	"k3snet.io/k3snet/pkg/podnet"
)

const apiTimeout = 10 * time.Second

var errNoRights = errors.New("needs root, or the capabilities NET_ADMIN and NET_RAW")

// facts are gathered once, for all checks.
type facts struct {
	cfg        config.Config
	privileged bool

	// status is the daemon's or, with daemonErr set, as much of it as doctor
	// could work out; planErr then says what stopped it.
	status    *status.Status
	daemonErr error
	planErr   error

	// client is nil, and nodes may be empty, without usable credentials.
	client *kube.Client
	nodes  cluster.View

	probeErr     error
	firewallErr  error
	legacy       []firewall.LegacyTable
	blockages    []blockage
	blockagesErr error
}

func gather(ctx context.Context, own config.Config) *facts {
	f := &facts{cfg: own, privileged: hasNetAdmin()}
	if f.status, f.daemonErr = status.Fetch(ctx); f.daemonErr == nil {
		f.cfg, f.daemonErr = status.FetchConfig(ctx)
	}
	if f.daemonErr != nil {
		f.cfg = own
		f.status = &status.Status{Node: status.Self{Bridge: own.Bridge}}
	}
	if f.cfg.Mode == config.ModeDisabled {
		return f
	}
	nodesErr := f.readNodes(ctx, own.Node)
	if f.daemonErr != nil {
		f.standIn(nodesErr)
	}
	f.blockages, f.blockagesErr = f.findBlockages()
	f.probeErr = f.probe(ctx)
	return f
}

// shutOut reports that a daemon may be running with settings that we cannot read.
func (f *facts) shutOut() bool { return errors.Is(f.daemonErr, fs.ErrPermission) }

func hasNetAdmin() bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	return err == nil && data[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}

func (f *facts) readNodes(ctx context.Context, caller config.Node) (err error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	source, name := f.cfg.Node, &f.status.Node.Name
	if caller.Kubeconfig == "" {
		caller = source
	}
	if source.NodesFile == "" {
		f.client, err = kube.Connect(caller.Kubeconfig, caller.APIURL)
	}
	if *name == "" {
		var unnamed error
		*name, unnamed = cluster.OwnName(ctx, f.client, source)
		err = cmp.Or(err, unnamed)
	}
	if err != nil {
		return err
	}
	f.nodes, err = cluster.Load(ctx, f.client, &f.cfg, *name)
	return err
}

// standIn fills in the status as the daemon would.
func (f *facts) standIn(nodesErr error) {
	s := f.status
	if f.privileged {
		var fw *firewall.Firewall
		if fw, f.firewallErr = firewall.New(&f.cfg, func(string) {}); f.firewallErr == nil {
			s.RefusedSources = fw.Refused()
			fw.Close()
		}
	}
	// What the last daemon told the plugin holds even without the Nodes.
	if n, err := podnet.ReadNode(); err == nil && len(n.PodCIDRs) > 0 {
		s.Node.PodCIDRs, s.Node.Bridge, s.Ready = n.PodCIDRs, n.Bridge, n.Ready
	}
	if nodesErr != nil {
		f.planErr = fmt.Errorf("the nodes are not known, so give doctor the daemon's flags (%w)", nodesErr)
		if f.shutOut() {
			f.planErr = errNoRights
		}
		return
	}
	p, err := f.plan()
	if err != nil {
		f.planErr = errors.New("this node has no usable pod range or uplink yet")
		s.Conditions = []status.Condition{{Name: "Plan", Message: err.Error(), Advice: "the daemon waits or ends for the same reason: check the node's name, podCIDRs and interface"}}
		return
	}
	s.Node.PodCIDRs, s.Node.Addresses = p.PodCIDRs, p.Offer.Local.List()
	for i := range p.Peers {
		s.Peers = append(s.Peers, describe(&p.Peers[i]))
	}
}

func (f *facts) plan() (*plan.Plan, error) {
	self := f.nodes.Node(f.status.Node.Name)
	if self == nil {
		return nil, fmt.Errorf("there is no node named %q", f.status.Node.Name)
	}
	links, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer links.Close()
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	host, err := underlay.Read(links, conn, f.cfg.Node.InterfaceCanReach, func(a *netlink.LinkAttrs) bool {
		return plan.CarriesPods(f.cfg.Bridge, a.Name, a.Alias)
	})
	if err != nil {
		return nil, err
	}
	uplink, err := plan.SelectUplink(host, f.cfg.Node, self, "")
	if err != nil {
		return nil, err
	}
	return plan.Make(plan.Input{Config: &f.cfg, Self: self, Nodes: f.nodes.Nodes, Uplink: uplink})
}

func describe(peer *plan.Peer) status.Peer {
	p := status.Peer{
		Name: peer.Node.Name, State: string(probe.Unknown), Reason: cmp.Or(peer.Problem, peer.Note), Duplicate: peer.Duplicate,
		Flannel: peer.Node.Offer != nil && peer.Node.Offer.Flannel,
	}
	if peer.Problem != "" {
		p.State = status.PeerSkipped
	} else if peer.Waiting {
		p.State = status.PeerWaiting
	}
	for _, h := range peer.Hops {
		p.Routes = append(p.Routes, status.Route{PodCIDR: h.CIDR, Path: string(h.Path), Endpoint: h.Endpoint, State: string(probe.Unknown), MTU: h.MTU})
	}
	return p
}

// unplanned says why the node's ranges and peers are not known, if they are not.
func (f *facts) unplanned() error {
	if f.planErr == nil && len(f.status.Node.PodCIDRs) == 0 {
		return errors.New("this node has no usable pod range or uplink yet")
	}
	return f.planErr
}

// maxProbed bounds doctor's own probes. For other routes the daemon's word,
// which may be some seconds old, has to do.
const maxProbed = 64

// probe replaces the routes' states by what is true now.
func (f *facts) probe(ctx context.Context) error {
	if err := f.unplanned(); err != nil {
		return err
	}
	if f.daemonErr != nil && !f.status.Ready {
		return errors.New("no daemon has set this node up since it booted")
	}
	type candidate struct {
		route *status.Route
		peer  *plan.Node
	}
	var candidates []candidate
	for _, p := range f.status.Peers {
		peer := f.nodes.Node(p.Name)
		if peer == nil {
			peer = &plan.Node{Name: p.Name, Offer: &plan.Offer{Flannel: p.Flannel}}
		}
		for i := range p.Routes {
			if r := &p.Routes[i]; r.State != status.PeerSkipped {
				candidates = append(candidates, candidate{r, peer})
			}
		}
	}
	urgency := map[string]int{string(probe.OK): 2, string(probe.Unknown): 1}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return urgency[a.route.State] - urgency[b.route.State] })
	var peers []plan.Peer
	routes := map[netip.Prefix]*status.Route{}
	for _, c := range candidates[:min(maxProbed, len(candidates))] {
		r := c.route
		routes[r.PodCIDR] = r
		peers = append(peers, plan.Peer{Node: c.peer, Hops: []plan.Hop{{CIDR: r.PodCIDR, Path: plan.Path(r.Path), Endpoint: r.Endpoint, MTU: r.MTU}}})
	}
	verdicts, err := probe.Survey(ctx, peers)
	for cidr, v := range verdicts {
		routes[cidr].State, routes[cidr].WorkingMTU = string(v.State), v.MTU
	}
	if errors.Is(err, fs.ErrPermission) {
		return errNoRights
	}
	return err
}
