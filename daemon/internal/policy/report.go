package policy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/phrase"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/pods"
)

// closedTooLong is far beyond the time that a kubelet takes to report a pod's address.
const closedTooLong = 15 * time.Second

// report sets the condition to the gravest fault, with the advice for that one.
func (e *Enforcer) report(u spec.Update, failure error, o *loop.Outcome) {
	check := loop.Check{Name: status.NetworkPolicy}
	add := func(err error, advice string) {
		if err != nil && check.Err == nil {
			check.Advice = advice
		}
		check.Err = errors.Join(check.Err, err)
	}
	if failure != nil {
		o.Retry, check.Severity = true, loop.UnreadyIf(!e.settled)
		add(fmt.Errorf("policies cannot be written: %w", failure), "The last rules stay in force, and new pods that a policy could select are closed")
	}
	switch {
	case kube.Refused(u.Err):
		// A node that is not open yet would start its pods unprotected.
		check.Severity = loop.UnreadyIf(!e.settled)
		add(u.Err, "Let the daemon get, list and watch pods, namespaces, networkpolicies and clusternetworkpolicies, or turn networkPolicy off")
	case u.Err != nil:
		check.Severity, check.Quiet = loop.UnreadyIf(!e.settled), check.Err == nil
		add(u.Err, "The last policies stay in force, and changes are missed. Check the API server")
	}
	if len(u.Policies) > 0 && u.Listed {
		e.reportLimits(add)
		add(notUnderstood(u.Policies), "What is not understood opens nothing. Rewrite that part of the policy")
		again, closed := e.closedPods()
		if waited := time.Since(e.listingSince); e.incomplete.Load() && waited < closedTooLong {
			again = max(listGrace-waited, listGrace/4)
		} else if e.incomplete.Load() {
			add(errors.New("the Pods that the policies need have not been listed yet"), "Until then they are taken for strangers. Check the API server")
		}
		o.Again = again
		add(closed, "A pod that a policy could select stays closed until the API has its Pod, bound to this node")
	}
	o.Checks = append(o.Checks, check)
}

func (e *Enforcer) reportLimits(add func(error, string)) {
	const modules = "Load the module, and restart the daemon"
	switch {
	case e.support.Verdicts != nil:
		add(fmt.Errorf("policies exist and are NOT enforced: %w", e.support.Verdicts), modules)
		return
	case e.support.Frames != nil:
		add(fmt.Errorf("pods can send as others, and so get past policies: %w", e.support.Frames), "The kernel needs CONFIG_NF_TABLES_BRIDGE")
	case e.support.Log != nil:
		add(fmt.Errorf("drops are counted but not kept: %w", e.support.Log), modules)
	}
	if !pods.HasBridgeNetfilter() {
		add(errors.New("policies are NOT enforced between the pods of this node, since br_netfilter is not loaded"), "Run: modprobe br_netfilter")
	}
	if _, err := sysctl.Get(sysctl.IPv4("kube-ipvs0", "forwarding")); err == nil {
		add(errors.New("kube-proxy's IPVS mode takes connections to Services past the forward hook: ingress rules are NOT enforced for "+
			"a backend on this node, and egress rules see the Service's address"), "Use kube-proxy's mode nftables or iptables, and delete the link kube-ipvs0")
	}
}

func notUnderstood(policies []*spec.Policy) error {
	var problems []string
	for _, p := range policies {
		for _, problem := range p.Problems {
			problems = append(problems, verdict.PolicyName(p)+": "+problem)
		}
	}
	return listed(problems, "%s")
}

func (e *Enforcer) closedPods() (again time.Duration, _ error) {
	var names []string
	for _, p := range e.ports {
		if left := closedTooLong - time.Since(p.since); p.closed() && left > 0 {
			again = max(again, left)
		} else if p.closed() {
			names = append(names, fmt.Sprintf("%q %v", p.name(), p.Addresses))
		}
	}
	return again, listed(names, "no Pod is known for %s")
}

// listed returns nil for an empty list.
func listed(list []string, format string) error {
	if len(list) == 0 {
		return nil
	}
	return fmt.Errorf(format, phrase.Clauses(list, len(list)))
}

// portAt is for a caller that holds the lock.
func (e *Enforcer) portAt(a netip.Addr) (port, bool) {
	for _, p := range e.ports {
		if slices.Contains(p.Addresses, a) {
			return p, true
		}
	}
	return port{}, false
}

// watching names the widest of the watches.
func watching(s spec.Scope) string {
	switch {
	case s.AllPods:
		return "all-pods"
	case len(s.PodsOf) > 0:
		return "some-namespaces"
	case s.Local:
		return "local-pods"
	}
	return "policies"
}

func (e *Enforcer) status() *status.PolicyStatus {
	s := &status.PolicyStatus{Audit: e.cfg.NetworkPolicyAudit, Cut: e.Cutter.cut.Load(), Drops: map[string]uint64{}}
	e.mu.Lock()
	s.Policies, s.Watching, s.WatchedPods = len(e.update.Policies), watching(e.update.Have), e.compiler.PodCount()
	for _, p := range e.ports {
		switch {
		case p.free:
			s.Free++
		case p.judged:
			s.Selected++
		default:
			s.Closed++
		}
	}
	e.mu.Unlock()
	var conn nft.Conn
	defer conn.Close()
	counts, _ := tables.Counts(&conn) // none is better than a false zero
	for cause, packets := range counts {
		s.Drops[string(cause)] = packets
	}
	return s
}

// Describe adds the summary.
func (e *Enforcer) Describe(_ context.Context, _ *plan.Network, s *status.Status) {
	s.Policy = e.status()
}

// Measure exports the same.
func (e *Enforcer) Measure(_ context.Context, _ *plan.Network, m status.Metrics) {
	s := e.status()
	m.Gauge("policies", "NetworkPolicies and ClusterNetworkPolicies in the cluster.", float64(s.Policies))
	m.Gauge("policy_watch", "The widest watch that the policies need.", 1, "scope", s.Watching)
	m.Gauge("policy_watched_pods", "Pods that are watched as peers.", float64(s.WatchedPods))
	for state, count := range map[string]int{"free": s.Free, "selected": s.Selected, "closed": s.Closed} {
		m.Gauge("policy_pods", "This node's pods while policies exist.", float64(count), "state", state)
	}
	m.Counter("policy_cut_connections_total", "Connections that were cut, or whose pod had gone.", s.Cut)
	name, help := "policy_dropped_packets_total", "Packets that network policy dropped."
	if s.Audit {
		name, help = "policy_audited_packets_total", "Packets that network policy would have dropped."
	}
	for cause, packets := range s.Drops {
		m.Counter(name, help, packets, "cause", cause)
	}
}
