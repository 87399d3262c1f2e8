// Package brief is a node's status in short: what "k3snet-daemon status --brief"
// hands to the kubectl plugin. Its size does not grow with the cluster. The two
// programs may be of different versions, so fields are only ever added.
package brief

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
)

// maxPeers bounds the faulty peers that are named.
const maxPeers = 32

// waiting is the state of a peer with no daemon yet.
const waiting = "waiting"

// Status is one node's.
type Status struct {
	Version string `json:"version"`
	Ready   bool   `json:"ready"`
	Node    struct {
		Backend   string         `json:"backend"`
		Addresses []netip.Addr   `json:"addresses"`
		PodCIDRs  []netip.Prefix `json:"podCIDRs"`
	} `json:"node"`
	// Faults are the conditions that do not hold.
	Faults []Condition `json:"faults"`
	// PeerStates counts the peers by state, and Paths their routes by path.
	PeerStates map[string]int `json:"peerStates"`
	Paths      map[string]int `json:"paths"`
	// FaultyPeers has the first few.
	FaultyPeers []Peer `json:"faultyPeers"`
	PodCount    int    `json:"podCount"`
	// Settings is the versioned file, without the node's own section. It holds no secrets.
	Settings string `json:"settings,omitempty"`
}

// Condition is an aspect of health.
type Condition struct {
	Name    string `json:"name"`
	Message string `json:"message"`
	Advice  string `json:"advice,omitempty"`
}

// Peer is another node, as this one finds it.
type Peer struct {
	Name   string `json:"name"`
	State  string `json:"state"`
	Reason string `json:"reason,omitempty"`
	Advice string `json:"advice,omitempty"`
}

// Faulty reports whether a peer's state is known to be bad.
func Faulty(state string) bool { return state != "ok" && state != "unknown" }

// Of shortens the output of "k3snet-daemon status -o json", of any version.
func Of(full []byte) (*Status, error) {
	var in struct {
		Status
		Conditions []struct {
			Condition
			OK bool
		}
		Peers []struct {
			Peer
			Routes []struct{ Path string }
		}
		Pods []struct{}
	}
	if err := json.Unmarshal(full, &in); err != nil {
		return nil, err
	}
	s := in.Status
	s.Faults, s.FaultyPeers, s.PeerStates, s.Paths, s.PodCount = []Condition{}, []Peer{}, map[string]int{}, map[string]int{}, len(in.Pods)
	for _, c := range in.Conditions {
		if !c.OK {
			s.Faults = append(s.Faults, c.Condition)
		}
	}
	for _, p := range in.Peers {
		s.PeerStates[p.State]++
		for _, r := range p.Routes {
			s.Paths[r.Path]++
		}
		if Faulty(p.State) {
			s.FaultyPeers = append(s.FaultyPeers, p.Peer)
		}
	}
	// Nodes that are meant to be without k3snet wait for ever, and must not crowd out the rest.
	rank := map[string]int{waiting: 1}
	slices.SortFunc(s.FaultyPeers, func(a, b Peer) int { return cmp.Or(rank[a.State]-rank[b.State], cmp.Compare(a.Name, b.Name)) })
	s.FaultyPeers = slices.Clone(s.FaultyPeers[:min(maxPeers, len(s.FaultyPeers))])
	return &s, nil
}

// Peers returns how many peers there are, and how many of them are faulty.
func (s *Status) Peers() (all, faulty int) {
	for state, count := range s.PeerStates {
		all += count
		if Faulty(state) {
			faulty += count
		}
	}
	return all, faulty
}

// StopWaitingFor forgets the peers that wait for a daemon which they are not meant to get.
func (s *Status) StopWaitingFor(leftOut map[string]bool) {
	s.FaultyPeers = slices.DeleteFunc(s.FaultyPeers, func(p Peer) bool { return p.State == waiting && leftOut[p.Name] })
	named := 0
	for _, p := range s.FaultyPeers {
		if p.State == waiting {
			named++
		}
	}
	// The count also covers those that the list has no room for.
	if rest := max(named, s.PeerStates[waiting]-len(leftOut)); rest > 0 {
		s.PeerStates[waiting] = rest
	} else {
		delete(s.PeerStates, waiting)
	}
}
