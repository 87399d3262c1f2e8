package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/cluster/membership"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

const apiTimeout = 10 * time.Second

var errNoRights = errors.New("needs root, or the capabilities NET_ADMIN and NET_RAW")

// facts are gathered once, for all checks.
type facts struct {
	cfg        config.Config
	privileged bool
	conn       *rtnl.Conn

	// status is the daemon's or, with daemonErr set, as much of it as doctor
	// could work out; planErr then says what stopped it.
	status    *status.Status
	daemonErr error
	planErr   error

	// client is nil, and nodes may be empty, without usable credentials.
	client *kube.Client
	nodes  cluster.View

	// unanswered has the podCIDRs in which nothing answered doctor's probes.
	unanswered map[netip.Prefix]bool

	// service is the API's, and dns the address of the cluster's DNS, if they are known.
	service    netip.AddrPort
	serviceErr error
	dns        netip.Addr

	// lacking are the rights that the daemon's credentials were found to lack, before rightsErr.
	lacking   []string
	rightsErr error
	nodesErr  error

	// subjects has the peer that a finding is about, or "" if it is about several.
	subjects map[Finding]string
	// names has those of the host's chains, tables and links, once they have been read.
	names *string

	probeErr     error
	firewallErr  error
	legacy       []xt.Listing
	blockages    []blockage
	blockagesErr error
}

func gather(ctx context.Context, conn *rtnl.Conn, own config.Config) (*facts, error) {
	f := &facts{cfg: own, conn: conn, privileged: kernel.HasNetAdmin(), subjects: map[Finding]string{}}
	f.status, f.daemonErr = status.Fetch(ctx)
	if f.daemonErr == nil {
		f.cfg, f.daemonErr = status.FetchConfig(ctx)
	}
	if f.daemonErr != nil {
		f.cfg = own
		f.status = &status.Status{Node: status.Self{Bridge: own.Bridge}}
	}
	if f.cfg.Mode == config.ModeDisabled {
		return f, nil
	}
	f.nodesErr = f.readNodes(ctx, own.Node)
	if f.daemonErr != nil && f.nodes.Node(f.status.Node.Name) == nil && !OnNode(own) {
		return nil, ErrNoNode
	}
	if f.daemonErr != nil {
		f.workOutStatus(ctx)
	}
	if f.cfg.Node.NodesFile == "" {
		f.lacking, f.rightsErr = missingRights(ctx, f)
		if f.service = apiService(); f.service.IsValid() {
			f.serviceErr = dial(ctx, f.service)
		}
	}
	f.blockages, f.blockagesErr = f.findBlockages(ctx)
	f.probeErr = f.probe(ctx)
	return f, nil
}

// OnNode reports whether k3snet, flannel or a kubelet has been on this machine.
func OnNode(cfg config.Config) bool {
	signs := []string{layout.RunDir, layout.StateDir, filepath.Join(cfg.CNI.BinDir, "k3snet"), "/run/flannel", "/var/lib/kubelet"}
	return slices.ContainsFunc(signs, func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	})
}

// about notes which peer a finding concerns.
func (f *facts) about(peer string, finding Finding) Finding {
	if other, noted := f.subjects[finding]; noted && other != peer {
		peer = ""
	}
	f.subjects[finding] = peer
	return finding
}

// shutOut reports that a daemon may be running with settings that we cannot read.
func (f *facts) shutOut() bool { return errors.Is(f.daemonErr, fs.ErrPermission) }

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

// workOutStatus fills in the status as the daemon would.
func (f *facts) workOutStatus(ctx context.Context) {
	s := f.status
	if f.privileged {
		fw := firewall.New(f.cfg.Firewall.Mode)
		f.firewallErr = fw.ChooseMode(ctx)
		s.RefusedSources = fw.Refused()
	}
	// What the last daemon told the plugin holds even without the Nodes.
	if n, err := pods.ReadSettings(); err == nil && len(n.PodCIDRs) > 0 {
		s.Node.PodCIDRs, s.Node.Bridge, s.Ready = n.PodCIDRs, n.Bridge, n.Ready
	}
	if f.nodesErr != nil {
		f.planErr = fmt.Errorf("the nodes are not known, so give doctor the daemon's flags (%w)", f.nodesErr)
		if f.shutOut() {
			f.planErr = errNoRights
		}
		return
	}
	n, err := f.network()
	if err != nil {
		f.planErr = errors.New("this node has no usable pod range or uplink yet")
		s.Conditions = []status.Condition{{Name: "Plan", Message: err.Error(), Advice: "the daemon waits or ends for the same reason: check the node's name, podCIDRs and interface"}}
		return
	}
	s.Node.PodCIDRs, s.Node.Addresses, s.Node.Interface = n.PodCIDRs, n.Offer.Local.List(), n.Uplink.Link().Name
	if n.Isolation != nil {
		s.Conditions = []status.Condition{{Name: status.Uplink, Message: n.Isolation.Error(), Advice: plan.IsolationAdvice}}
	}
	unprobed := probe.New()
	for _, peer := range n.Peers {
		s.Peers = append(s.Peers, unprobed.Describe(n, peer, nil))
	}
}

// network returns the one that a daemon would plan.
func (f *facts) network() (*plan.Network, error) {
	name := f.status.Node.Name
	if f.nodes.Node(name) == nil {
		return nil, fmt.Errorf("there is no node named %q", name)
	}
	// The first plan says whose ways the kernel is to be asked about.
	var n *plan.Network
	for range 2 {
		h, err := host.Read(f.conn, &f.cfg, n)
		if err != nil {
			return nil, err
		}
		p := plan.Make(plan.Facts{
			Config: &f.cfg, Name: name, Nodes: f.nodes.Nodes, Synced: true, Host: h, APIServer: membership.APIServer(f.client),
		})
		if p.Proposed == nil {
			return nil, cmp.Or(p.Unplanned, p.Withheld)
		}
		n = p.Proposed
	}
	return n, nil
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
		peers = append(peers, plan.Peer{Node: c.peer, Hops: []plan.Hop{hopOf(r)}})
	}
	verdicts, err := probe.Sweep(ctx, f.status.Node.PodCIDRs, peers)
	f.unanswered = map[netip.Prefix]bool{}
	for cidr, v := range verdicts {
		if v.State == probe.Down || v.State == probe.Blocked || v.State == probe.Silent {
			f.unanswered[cidr] = true
		}
		// The daemon knows more of a silent peer: whether any has answered before.
		if r := routes[cidr]; v.State != probe.Silent || r.State != string(probe.Down) {
			r.State, r.WorkingMTU = v.Shown(), v.MTU
		}
	}
	if errors.Is(err, fs.ErrPermission) {
		return errNoRights
	}
	return err
}
