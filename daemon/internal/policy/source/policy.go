package source

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/internal/document"
)

// maxProblems bounds what one policy can put into conditions and Events.
const maxProblems = 8

// A draft is a policy that is being read.
type draft struct{ *spec.Policy }

// decodePolicy reads what both kinds have in common, and leaves the spec to read.
func decodePolicy(m watch.Message, read func(draft, json.RawMessage)) (entry[*spec.Policy], error) {
	var o struct {
		Metadata struct{ Namespace, Name, UID string }
		Spec     json.RawMessage
	}
	if err := json.Unmarshal(m, &o); err != nil {
		return entry[*spec.Policy]{}, fmt.Errorf("%w: %w", watch.ErrMalformed, err)
	}
	p := &spec.Policy{Namespace: o.Metadata.Namespace, Name: o.Metadata.Name, UID: o.Metadata.UID}
	read(draft{p}, o.Spec)
	return entry[*spec.Policy]{key: key{p.Namespace, p.Name}, value: p}, nil
}

// problem records what was not understood, and what follows from that.
func (d draft) problem(where string, err error, effect string) {
	if len(d.Problems) < maxProblems {
		d.Problems = append(d.Problems, fmt.Sprintf("%s: %.200s; %s", where, err, effect))
	}
}

// readSpec decodes a policy's spec. A further field beside the known ones is reported, and changes none of them.
func (d draft) readSpec(raw json.RawMessage, into any) error {
	if raw == nil {
		return nil
	}
	unknown := strict(raw, into)
	if unknown == nil {
		return nil
	}
	err := json.Unmarshal(raw, into)
	if err == nil {
		d.problem("spec", unknown, "it is passed over")
	}
	return err
}

// strict decodes JSON that must have no field but those of into.
func strict(raw json.RawMessage, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

func unknown(what, text string) error {
	return fmt.Errorf("unknown %s %q", what, document.Shorten(text))
}

// exactlyOne checks that one of several alternatives is given. The API server prunes a field that its schema lacks.
func exactlyOne(given ...bool) error {
	if i := slices.Index(given, true); i < 0 {
		return errors.New("it has no known field")
	} else if slices.Contains(given[i+1:], true) {
		return errors.New("it has fields that exclude each other")
	}
	return nil
}

// ruleName says where a rule is, as a path in the spec.
func ruleName(d spec.Direction, index int) string { return fmt.Sprintf("%s[%d]", d, index) }

// peersField is the name of a rule's list of peers.
var peersField = [2]string{spec.Ingress: "from", spec.Egress: "to"}

// peersOf returns the list that fits the direction. The other must not be there.
func peersOf(d spec.Direction, from, to []json.RawMessage) ([]json.RawMessage, error) {
	lists := [2][]json.RawMessage{spec.Ingress: from, spec.Egress: to}
	if lists[1-d] != nil {
		return nil, unknown("field", peersField[1-d])
	}
	return lists[d], nil
}

type labelSelector struct {
	MatchLabels      map[string]string
	MatchExpressions []struct {
		Key, Operator string
		Values        []string
	}
}

// convert takes nil for the selector that matches all.
func (l *labelSelector) convert() (s spec.Selector, err error) {
	if l == nil {
		return nil, nil
	}
	for k, value := range l.MatchLabels {
		s = append(s, spec.Requirement{Key: k, Values: []string{value}})
	}
	for _, e := range l.MatchExpressions {
		needsValues := e.Operator == "In" || e.Operator == "NotIn"
		switch {
		case !needsValues && e.Operator != "Exists" && e.Operator != "DoesNotExist":
			return nil, unknown("operator", e.Operator)
		case needsValues != (len(e.Values) > 0):
			return nil, fmt.Errorf("the operator %s cannot take %d values", e.Operator, len(e.Values))
		}
		values := slices.Compact(slices.Sorted(slices.Values(e.Values)))
		s = append(s, spec.Requirement{Key: e.Key, Values: values, Not: e.Operator == "NotIn" || e.Operator == "DoesNotExist"})
	}
	slices.SortStableFunc(s, func(a, b spec.Requirement) int { return cmp.Compare(a.Key, b.Key) })
	return s, nil
}

func selectPods(namespace string, namespaces, pods *labelSelector) (*spec.Pods, error) {
	ofNamespaces, err := namespaces.convert()
	if err != nil {
		return nil, err
	}
	ofPods, err := pods.convert()
	return &spec.Pods{Namespace: namespace, Namespaces: ofNamespaces, Pods: ofPods}, err
}

// parseRange refuses leading zeros and IPv4 in IPv6's form, which programs read in different ways.
func parseRange(text string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(text)
	if err != nil || p.Addr().Is4In6() {
		return netip.Prefix{}, fmt.Errorf("%q is not a plain CIDR", document.Shorten(text))
	}
	return p.Masked(), nil
}

func portRange(protocol spec.Protocol, first, last int) (spec.Port, error) {
	if first < 1 || last < first || last > 65535 {
		return spec.Port{}, fmt.Errorf("%d to %d is not a range of ports", first, last)
	}
	return spec.Port{Protocol: protocol, First: uint16(first), Last: uint16(last)}, nil
}
