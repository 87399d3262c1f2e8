// Package parts is the list of all that the daemon does. A new feature is a
// folder and a line here.
package parts

import (
	"k3snet.io/k3snet/daemon/internal/canary"
	"k3snet.io/k3snet/daemon/internal/cluster/membership"
	"k3snet.io/k3snet/daemon/internal/dataplane/bgp"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/dataplane/multicast"
	"k3snet.io/k3snet/daemon/internal/dataplane/node"
	"k3snet.io/k3snet/daemon/internal/dataplane/routing"
	"k3snet.io/k3snet/daemon/internal/dataplane/speed"
	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/rollout"
	"k3snet.io/k3snet/daemon/internal/serve"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/takeover/handover"
	"k3snet.io/k3snet/daemon/internal/trace/witness"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// Shared is what the parts have in common. To list what they own on the node,
// Config is enough.
type Shared struct {
	Config *config.Config
	// Client is nil without Kubernetes.
	Client *kube.Client
	// Conn is for the parts on the loop's own goroutine.
	Conn   *rtnl.Conn
	Health *status.Health
}

// List returns the parts in their order, and the one that answers for all of them.
// It touches nothing.
func List(s Shared) (list []loop.Entry, server *serve.Server) {
	cfg := s.Config
	server = &serve.Server{Config: cfg, Health: s.Health}
	nodes := &membership.Follower{Config: cfg, Client: s.Client}
	tunnels, routes := routing.New(s.Conn, cfg.WireGuard)
	fw := firewall.New(cfg.Firewall.Mode)
	routes.RulesBehind, fw.Chains.Next = fw.Chains.Behind, routes
	bridge := node.NewBridge(cfg.Bridge, cfg.CNI.ConfDir)
	prober, rules := probe.New(), &host.Policy{Conn: s.Conn}
	handshakes := &routing.Handshakes{Absent: prober.Absent}
	peers := &probe.Part{Prober: prober, Refused: routes.Refused, Explain: rules.Explain}
	forwarding := &canary.Part{Rig: &canary.Rig{}, Masquerade: cfg.Masquerade}
	enforcer := policy.New(cfg, s.Client)
	withPolicy := func(e loop.Entry) loop.Entry { return loop.Feature(cfg.NetworkPolicy, status.NetworkPolicy, e) }
	takeover := &handover.Part{Config: cfg, Unproven: prober.Unproven, Parts: func() []loop.Entry { return list }}
	files := &node.Files{CNI: cfg.CNI, Custom: cfg.Mode == config.ModeCustom, SubnetFile: cfg.SubnetFile}
	const prepare = plan.Prepare

	list = []loop.Entry{
		{Part: server, On: loop.Poll, Always: true, Beside: true, Stays: true},

		// What is read.
		{Part: nodes, Step: prepare, Always: true, Early: true},
		{Part: &host.Part{Config: cfg, Conn: s.Conn, Expects: routes.Expects, Missed: routes.Missed}, On: loop.Host, Always: true},
		{Part: &membership.Standing{NodesFile: s.Client == nil}, Step: prepare, Always: true},
		{Part: &routing.Rejections{Conn: s.Conn}, Always: true},
		{Part: takeover, On: loop.Host | loop.Forward, Step: prepare, Always: true, Beside: true},
		{Part: &routing.Key{Path: cfg.WireGuard.KeyFile}, On: loop.Host, Step: prepare, Always: true, Beside: true, Stays: true},

		// What is written.
		{Part: tunnels, On: loop.Routes, Step: prepare},
		{Part: handshakes},
		{Part: &handshakes.Store, Beside: true},
		{Part: &fw.Monitor, On: loop.Poll},
		{Part: &fw.Table, On: loop.Rules, Step: prepare},
		{Part: &fw.Chains, On: loop.Rules, Step: prepare, Beside: true},
		{Part: &routing.Forwarding{}, On: loop.Forwarding | loop.Sysctls, Step: prepare},
		{Part: routes, On: loop.Routes, Step: prepare},
		{Part: &fw.StaleFlows, Beside: true},
		{Part: &firewall.Tracking{Settled: cfg.VXLAN.Conntrack}, On: loop.Silence, Always: true, Beside: true},
		{Part: &fw.Exemptions, On: loop.NAT, Step: prepare, Beside: true},
		{Part: &fw.Accept, On: loop.Forward, Step: prepare, Beside: true},
		{Part: bridge, On: loop.Pods, Step: prepare, Beside: true, Stays: true},
		{Part: &bridge.Leases, Step: prepare, Beside: true},
		{Part: &bridge.HostPorts, Step: prepare, Beside: true},
		withPolicy(loop.Entry{Part: &enforcer.Surveyor, On: loop.Pods, Beside: true}),
		withPolicy(loop.Entry{Part: enforcer, On: loop.Rules, Step: prepare, Beside: true}),
		withPolicy(loop.Entry{Part: &enforcer.Cutter, Beside: true}),
		loop.Feature(cfg.Multicast, status.Multicast, loop.Entry{Part: &multicast.Rules{Bridge: cfg.Bridge}, On: loop.Pods | loop.Routes | loop.Rules, Beside: true}),
		loop.Feature(cfg.Multicast, status.Multicast, loop.Entry{Part: &multicast.Copies{}, On: loop.Routes}),
		loop.Feature(cfg.FastPath, status.FastPath, loop.Entry{Part: &speed.FastPath{}, On: loop.Host, Beside: true}),
		loop.Feature(cfg.BigTCP, status.BigTCP, loop.Entry{Part: &speed.BigTCP{}, On: loop.Host, Beside: true}),

		// What is told.
		{Part: forwarding.Rig, On: loop.Host | loop.Rules, Step: prepare, Beside: true},
		{Part: forwarding, On: loop.Poll, Always: true, Beside: true},
		{Part: rules, On: loop.Host},
		{Part: witness.Leftovers{}},
		{Part: peers, On: loop.Poll},
		{Part: &rollout.Part{Config: cfg, Peers: peers, Forwarding: forwarding}, On: loop.Poll, Always: true, Beside: true},
		{Part: &membership.Publisher{Config: cfg, Client: s.Client}, Step: plan.Publish, Always: true, Beside: true, Stays: true},
		{Part: &multicast.Members{On: cfg.Multicast, Client: s.Client}, Beside: true},
		loop.Feature(cfg.BGP.ASN != 0, status.BGP, loop.Entry{Part: &bgp.Speaker{Config: cfg.BGP}, Always: true}),
		{Part: &membership.Answerer{Client: s.Client}, Always: true, Beside: true},
		{Part: &membership.Recorder{Follower: nodes, Health: s.Health}, On: loop.Poll, Always: true, Beside: true},
		{Part: files, On: loop.Poll, Step: plan.Open, Always: true, Beside: true},
	}
	return list, server
}
