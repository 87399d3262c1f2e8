package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/intstr"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

func decodeNetworkPolicy(m watch.Message) (entry[*spec.Policy], error) {
	return decodePolicy(m, draft.readNetworkPolicy)
}

// readNetworkPolicy leaves out what it does not understand: the rules only allow.
func (d draft) readNetworkPolicy(raw json.RawMessage) {
	var in struct {
		PodSelector     json.RawMessage
		PolicyTypes     []string
		Ingress, Egress []json.RawMessage
	}
	d.Tier, d.Subject = spec.Namespaced, spec.Pods{Namespace: d.Namespace}
	if err := d.readSpec(raw, &in); err != nil {
		d.Isolates = [2]bool{true, true}
		d.problem("spec", err, "the policy isolates its whole namespace, and allows nothing")
		return
	}
	if len(in.PolicyTypes) == 0 {
		d.Isolates = [2]bool{spec.Ingress: true, spec.Egress: len(in.Egress) > 0}
	}
	for _, name := range in.PolicyTypes {
		switch name {
		case "Ingress":
			d.Isolates[spec.Ingress] = true
		case "Egress":
			d.Isolates[spec.Egress] = true
		default:
			d.problem("policyTypes", unknown("type", name), "it is passed over")
		}
	}
	if in.PodSelector != nil {
		var selector labelSelector
		err := strict(in.PodSelector, &selector)
		if err == nil {
			d.Subject.Pods, err = selector.convert()
		}
		if err != nil {
			d.problem("podSelector", err, "the policy isolates its whole namespace, and allows nothing")
			return
		}
	}
	for direction, rules := range [2][]json.RawMessage{spec.Ingress: in.Ingress, spec.Egress: in.Egress} {
		if !d.Isolates[direction] {
			continue
		}
		for i, rule := range rules {
			d.Rules[direction] = append(d.Rules[direction], d.networkRule(spec.Direction(direction), i, rule))
		}
	}
}

func (d draft) networkRule(direction spec.Direction, index int, raw json.RawMessage) spec.Rule {
	var in struct{ From, To, Ports []json.RawMessage }
	malformed := strict(raw, &in)
	peers, err := peersOf(direction, in.From, in.To)
	if err = cmp.Or(malformed, err); err != nil {
		d.problem(ruleName(direction, index), err, "the rule matches nothing")
		return spec.Rule{}
	}
	leaveOut := func(field string, i int, err error) {
		d.problem(fmt.Sprintf("%s.%s[%d]", ruleName(direction, index), field, i), err, "it matches nothing")
	}
	rule := spec.Rule{AllPeers: len(peers) == 0, AllPorts: len(in.Ports) == 0}
	for i, raw := range peers {
		if peer, err := networkPeer(d.Namespace, raw); err != nil {
			leaveOut(peersField[direction], i, err)
		} else {
			rule.Peers = append(rule.Peers, peer)
		}
	}
	for i, raw := range in.Ports {
		if port, err := networkPort(raw); err != nil {
			leaveOut("ports", i, err)
		} else {
			rule.Ports = append(rule.Ports, port)
		}
	}
	return rule
}

func networkPeer(namespace string, raw json.RawMessage) (spec.Peer, error) {
	var in struct {
		PodSelector, NamespaceSelector *labelSelector
		IPBlock                        *struct {
			CIDR   string
			Except []string
		}
	}
	if err := strict(raw, &in); err != nil {
		return spec.Peer{}, err
	}
	if err := exactlyOne(in.PodSelector != nil || in.NamespaceSelector != nil, in.IPBlock != nil); err != nil {
		return spec.Peer{}, err
	}
	if in.IPBlock == nil {
		if in.NamespaceSelector != nil {
			namespace = ""
		}
		pods, err := selectPods(namespace, in.NamespaceSelector, in.PodSelector)
		return spec.Peer{Pods: pods}, err
	}
	prefix, err := parseRange(in.IPBlock.CIDR)
	block := &spec.Block{Prefix: prefix}
	for _, text := range in.IPBlock.Except {
		except, bad := parseRange(text)
		block.Except, err = append(block.Except, except), cmp.Or(err, bad)
	}
	return spec.Peer{Block: block}, err
}

func networkPort(raw json.RawMessage) (spec.Port, error) {
	in := struct {
		Protocol string
		Port     *intstr.IntOrString
		EndPort  *int
	}{Protocol: "TCP"}
	if err := strict(raw, &in); err != nil {
		return spec.Port{}, err
	}
	protocol := protocols[in.Protocol]
	switch {
	case protocol == 0:
		return spec.Port{}, unknown("protocol", in.Protocol)
	case in.Port != nil && in.Port.StrVal == "":
		first := int(in.Port.IntVal)
		return portRange(protocol, first, *cmp.Or(in.EndPort, &first))
	case in.EndPort != nil:
		return spec.Port{}, errors.New("endPort needs a port that is a number")
	case in.Port != nil:
		return spec.Port{Protocol: protocol, Name: in.Port.StrVal}, nil
	}
	return spec.Port{Protocol: protocol, Last: 65535}, nil
}
