package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

var (
	tiers   = map[string]spec.Tier{"Admin": spec.Admin, "Baseline": spec.Baseline}
	actions = map[string]spec.Action{"Accept": spec.Accept, "Deny": spec.Deny, "Pass": spec.Pass}

	errDomainNames = errors.New("domainNames is not supported")
)

func decodeClusterPolicy(m watch.Message) (entry[*spec.Policy], error) {
	return decodePolicy(m, draft.readClusterPolicy)
}

func (d draft) readClusterPolicy(raw json.RawMessage) {
	var in struct {
		Tier            string
		Priority        int32
		Subject         json.RawMessage
		Ingress, Egress []json.RawMessage
	}
	// A policy whose place or subject is in doubt may only close.
	doubtful := false
	doubt := func(where string, err error, effect string) {
		doubtful = true
		d.problem(where, err, effect+"its Accept rules match nothing, and its Pass rules deny")
	}
	if err := d.readSpec(raw, &in); err != nil {
		doubt("spec", err, "")
	}
	var known bool
	d.Priority = in.Priority
	if d.Tier, known = tiers[in.Tier]; !known {
		d.Tier, d.Priority = spec.Admin, -1
		doubt("tier", unknown("tier", in.Tier), "the policy comes first, ")
	}
	if subject, err := clusterSubject(in.Subject); err != nil {
		doubt("subject", err, "the policy selects all pods, ")
	} else {
		d.Subject = *subject
	}
	for direction, rules := range [2][]json.RawMessage{spec.Ingress: in.Ingress, spec.Egress: in.Egress} {
		for i, raw := range rules {
			rule := d.clusterRule(spec.Direction(direction), i, raw)
			if doubtful && rule.Action == spec.Accept {
				rule = spec.Rule{Name: rule.Name}
			} else if doubtful {
				rule.Action = spec.Deny
			}
			d.Rules[direction] = append(d.Rules[direction], rule)
		}
	}
}

// clusterPods is a subject, or a peer that is pods.
type clusterPods struct {
	Namespaces *labelSelector
	Pods       *struct{ NamespaceSelector, PodSelector *labelSelector }
}

func (c clusterPods) convert() (*spec.Pods, error) {
	if c.Pods != nil {
		return selectPods("", c.Pods.NamespaceSelector, c.Pods.PodSelector)
	}
	return selectPods("", c.Namespaces, nil)
}

func clusterSubject(raw json.RawMessage) (*spec.Pods, error) {
	var in clusterPods
	if err := strict(raw, &in); err != nil {
		return nil, err
	}
	if err := exactlyOne(in.Namespaces != nil, in.Pods != nil); err != nil {
		return nil, err
	}
	return in.convert()
}

// clusterRule fails closed as the API asks: an Accept that is not understood matches nothing, and any other rule denies all.
func (d draft) clusterRule(direction spec.Direction, index int, raw json.RawMessage) spec.Rule {
	var in struct {
		Name, Action        string
		From, To, Protocols []json.RawMessage
	}
	malformed := strict(raw, &in)
	where := ruleName(direction, index)
	action, known := actions[in.Action]
	if !known {
		action = spec.Deny
		d.problem(where, unknown("action", in.Action), "the rule denies")
	}
	failClosed := func(where string, err error) spec.Rule {
		if action == spec.Accept {
			d.problem(where, err, "the rule matches nothing")
			return spec.Rule{Name: in.Name}
		}
		d.problem(where, err, "the rule denies everything")
		return spec.Rule{Name: in.Name, Action: spec.Deny, AllPeers: true, AllPorts: true}
	}
	peers, err := peersOf(direction, in.From, in.To)
	if err = cmp.Or(malformed, err); err != nil {
		return failClosed(where, err)
	}
	if len(peers) == 0 {
		return failClosed(where, errors.New("it has no peers"))
	}
	rule := spec.Rule{Name: in.Name, Action: action, AllPorts: len(in.Protocols) == 0}
	for i, raw := range peers {
		found, err := clusterPeers(direction, raw)
		switch at := fmt.Sprintf("%s.%s[%d]", where, peersField[direction], i); {
		case errors.Is(err, errDomainNames) && action == spec.Accept:
			d.problem(at, err, "it matches nothing")
		case err != nil:
			return failClosed(at, err)
		}
		rule.Peers = append(rule.Peers, found...)
	}
	for i, raw := range in.Protocols {
		port, err := clusterPort(raw)
		if err != nil {
			return failClosed(fmt.Sprintf("%s.protocols[%d]", where, i), err)
		}
		rule.Ports = append(rule.Ports, port)
	}
	return rule
}

func clusterPeers(direction spec.Direction, raw json.RawMessage) (peers []spec.Peer, _ error) {
	var in struct {
		clusterPods
		Nodes                 *labelSelector
		Networks, DomainNames []string
	}
	var into any = &in
	if direction == spec.Ingress {
		into = &in.clusterPods
	}
	if err := strict(raw, into); err != nil {
		return nil, err
	}
	switch err := exactlyOne(in.Namespaces != nil, in.Pods != nil, in.Nodes != nil, len(in.Networks) > 0, len(in.DomainNames) > 0); {
	case err != nil:
		return nil, err
	case len(in.DomainNames) > 0:
		return nil, errDomainNames
	case in.Nodes != nil:
		nodes, err := in.Nodes.convert()
		return []spec.Peer{{Nodes: &nodes}}, err
	case len(in.Networks) == 0:
		pods, err := in.convert()
		return []spec.Peer{{Pods: pods}}, err
	}
	for _, text := range in.Networks {
		prefix, err := parseRange(text)
		if err != nil {
			return nil, err
		}
		peers = append(peers, spec.Peer{Block: &spec.Block{Prefix: prefix}})
	}
	return peers, nil
}

func clusterPort(raw json.RawMessage) (spec.Port, error) {
	type ports struct {
		DestinationPort struct {
			Number *int
			Range  *struct{ Start, End int }
		}
	}
	var in struct {
		TCP, UDP, SCTP       *ports
		DestinationNamedPort string
	}
	if err := strict(raw, &in); err != nil {
		return spec.Port{}, err
	}
	if err := exactlyOne(in.TCP != nil, in.UDP != nil, in.SCTP != nil, in.DestinationNamedPort != ""); err != nil {
		return spec.Port{}, err
	}
	for protocol, given := range map[spec.Protocol]*ports{spec.TCP: in.TCP, spec.UDP: in.UDP, spec.SCTP: in.SCTP} {
		if given == nil {
			continue
		}
		port := given.DestinationPort
		if err := exactlyOne(port.Number != nil, port.Range != nil); err != nil {
			return spec.Port{}, err
		}
		if port.Range != nil {
			return portRange(protocol, port.Range.Start, port.Range.End)
		}
		return portRange(protocol, *port.Number, *port.Number)
	}
	return spec.Port{Name: in.DestinationNamedPort}, nil
}
