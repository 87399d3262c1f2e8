package policy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/policy/source"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// askTimeout bounds the questions to the API for one answer.
const askTimeout = 10 * time.Second

// Respond serves explain and drops on the daemon's socket.
func (e *Enforcer) Respond(mux *http.ServeMux) {
	handle := func(path string, answer func(context.Context, *http.Request) (any, error)) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), askTimeout)
			defer cancel()
			value, err := answer(ctx, r)
			if err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			_ = json.NewEncoder(w).Encode(value)
		})
	}
	handle("/policy/drops", func(ctx context.Context, _ *http.Request) (any, error) {
		return status.Drops{Audit: e.cfg.NetworkPolicyAudit, Drops: e.recentDrops(ctx)}, nil
	})
	handle("/policy/explain", func(ctx context.Context, r *http.Request) (any, error) {
		q, err := ParseQuestion(r.FormValue("from"), r.FormValue("to"))
		if err != nil {
			return nil, err
		}
		return e.explain(ctx, q)
	})
}

// view is the cluster at one moment.
type view struct {
	spec.Update
	world *verdict.World
}

// explain serves any two pods of the cluster, since every node has all policies.
func (e *Enforcer) explain(ctx context.Context, q Question) (a status.Answer, err error) {
	e.mu.Lock()
	v := view{e.update, e.world}
	e.mu.Unlock()
	if len(v.Policies) == 0 {
		v.world = &verdict.World{}
	}
	if !v.Listed || len(v.Policies) > 0 && (!v.Have.Local || v.world == nil) {
		return a, errors.New("this node does not know the policies yet, or cannot enforce them; k3snet-daemon status says why")
	}
	client, from, err := e.resolve(ctx, q.from)
	if err != nil {
		return a, err
	}
	server, to, err := e.resolve(ctx, q.to)
	if err != nil {
		return a, err
	}
	port, err := q.portOn(server)
	if err != nil {
		return a, err
	}

	var answers []status.Answer
	for _, f := range inet.Families {
		if from[f].IsValid() && to[f].IsValid() {
			answers = append(answers, e.answer(v, from[f], client, to[f], server, port))
		}
	}
	if len(answers) == 0 {
		return a, fmt.Errorf("the two have no IP family in common: %v and %v. A pod has no address until it has started", from.List(), to.List())
	}
	if a = answers[0]; len(answers) > 1 && answers[1].Allowed != a.Allowed {
		a.Notes = append(a.Notes, fmt.Sprintf("over IPv6 the verdict is the other one; ask with %s and %s", from[inet.IPv6], to[inet.IPv6]))
	}
	return a, nil
}

// resolve returns a nil pod for an address that none has.
func (e *Enforcer) resolve(ctx context.Context, who end) (*spec.Pod, inet.Pair, error) {
	if !who.addr.IsValid() {
		pod, err := e.source.Pod(ctx, who.namespace, who.name)
		if errors.Is(err, source.ErrHostNetwork) {
			err = fmt.Errorf("%w; policies know it only by its node's address, so ask with that", err)
		}
		if err != nil {
			return nil, inet.Pair{}, err
		}
		return &pod.Pod, inet.PairOf(pod.Addrs...), nil
	}
	e.mu.Lock()
	known := e.podAt(who.addr)
	e.mu.Unlock()
	if known != nil {
		return known, inet.PairOf(who.addr), nil
	}
	pod, err := e.source.PodAt(ctx, who.addr)
	if pod == nil {
		return nil, inet.PairOf(who.addr), err
	}
	return &pod.Pod, inet.PairOf(who.addr), nil
}

func (q Question) portOn(server *spec.Pod) (verdict.Port, error) {
	if q.portName == "" {
		return q.port, nil
	}
	if server == nil {
		return q.port, fmt.Errorf("only a pod has named ports; give %q as a number", q.portName)
	}
	for _, p := range server.Ports {
		if p.Name == q.portName && (q.port.Protocol == 0 || q.port.Protocol == p.Protocol) {
			return verdict.Port{Protocol: p.Protocol, Number: p.Number}, nil
		}
	}
	return q.port, fmt.Errorf("%s/%s has no port named %q; give its number", server.Namespace, server.Name, q.portName)
}

func (e *Enforcer) answer(v view, from netip.Addr, client *spec.Pod, to netip.Addr, server *spec.Pod, port verdict.Port) status.Answer {
	if port.Protocol == unix.IPPROTO_ICMP && to.Is6() {
		port.Protocol = unix.IPPROTO_ICMPV6
	}
	a := status.Answer{From: party(from, client), To: party(to, server), Port: port.String(), Audit: e.cfg.NetworkPolicyAudit}
	source, destination := endpoint(v.world, from, client), endpoint(v.world, to, server)
	a.Egress = verdict.Explain(v.Policies, spec.Egress, source, destination, port)
	a.Ingress = verdict.Explain(v.Policies, spec.Ingress, source, destination, port)
	home, _ := v.world.RangeOf(to)
	fromItsNode := slices.Contains(home.Node, from) || home.Prefix.Contains(from) && from.Less(home.FirstPod())
	switch {
	case len(v.Policies) == 0:
		a.Egress.Reason, a.Ingress.Reason = "the cluster has no policy", "the cluster has no policy"
	case server != nil && fromItsNode:
		a.Ingress = verdict.Explanation{Direction: a.Ingress.Direction, Allowed: true, Reason: "a pod's own node always reaches it"}
	case server == nil && !destination.Unclaimed:
		a.Notes = append(a.Notes, "policies see a connection to a Service as one to its pod: if this is a Service's address, ask about the pod")
	}
	a.Allowed = a.Egress.Allowed && a.Ingress.Allowed
	if !v.Have.Nodes && server == nil && slices.ContainsFunc(v.Policies, selectsNodes) {
		a.Notes = append(a.Notes, "some rule selects Nodes, which this node does not watch; if the address is a Node's, ask on the client's node")
	}
	if !a.Audit && !fromItsNode {
		a.Notes = append(a.Notes, e.checkKernel(from, spec.Egress, to, port, a.Egress)...)
		a.Notes = append(a.Notes, e.checkKernel(to, spec.Ingress, from, port, a.Ingress)...)
	}
	return a
}

func selectsNodes(p *spec.Policy) bool {
	return slices.ContainsFunc(p.Rules[spec.Egress], func(r spec.Rule) bool {
		return slices.ContainsFunc(r.Peers, func(peer spec.Peer) bool { return peer.Nodes != nil })
	})
}

// checkKernel has something to say only of a pod on this node.
func (e *Enforcer) checkKernel(own netip.Addr, d spec.Direction, peer netip.Addr, port verdict.Port, x verdict.Explanation) []string {
	e.mu.Lock()
	_, local := e.portAt(own)
	e.mu.Unlock()
	if !local {
		return nil
	}
	var conn nft.Conn
	defer conn.Close()
	switch allowed, err := tables.Follow(&conn, own, d, peer, port); {
	case err != nil:
		return []string{fmt.Sprintf("this node's rules for the %s cannot be read: %v", d, err)}
	case allowed != x.Allowed:
		does := map[bool]string{true: "allow", false: "deny"}[allowed]
		return []string{fmt.Sprintf("this node's rules disagree, and %s the %s: a change is on its way, or k3snet-daemon status says why", does, d)}
	}
	return nil
}
