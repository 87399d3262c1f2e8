package status

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"net/url"
	"time"

	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// PolicyStatus is network policy on this node. Here too, fields are only ever added.
type PolicyStatus struct {
	Audit    bool `json:"audit,omitempty"`
	Policies int  `json:"policies"`
	// Watching is policies, local-pods, some-namespaces or all-pods.
	Watching    string `json:"watching"`
	WatchedPods int    `json:"watchedPods"`
	// Of the node's pods, no policy selects the Free ones, and the Closed ones wait for their Pod to be known.
	Free     int `json:"free"`
	Selected int `json:"selected"`
	Closed   int `json:"closed"`
	// Drops counts packets by cause, and Cut connections.
	Drops map[string]uint64 `json:"drops"`
	Cut   uint64            `json:"cut"`
}

// Party is one end of a connection.
type Party struct {
	Address netip.Addr `json:"address,omitzero"`
	// Pod is NAMESPACE/NAME, if the address is a pod's.
	Pod string `json:"pod,omitempty"`
}

// Answer says whether policies allow a connection.
type Answer struct {
	From    Party               `json:"from"`
	To      Party               `json:"to"`
	Port    string              `json:"port"`
	Allowed bool                `json:"allowed"`
	Audit   bool                `json:"audit,omitempty"`
	Egress  verdict.Explanation `json:"egress"`
	Ingress verdict.Explanation `json:"ingress"`
	Notes   []string            `json:"notes,omitempty"`
}

// Drops are a node's recent ones, the latest first. With Audit they were let through.
type Drops struct {
	Audit bool   `json:"audit,omitempty"`
	Drops []Drop `json:"drops"`
}

// Drop is the logged packets that had the same ends and port.
type Drop struct {
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
	Packets uint64    `json:"packets"`
	From    Party     `json:"from"`
	To      Party     `json:"to"`
	Port    string    `json:"port"`
	// Cause is denied, unjudged, forged or link-scope.
	Cause       string               `json:"cause"`
	Reason      string               `json:"reason"`
	Explanation *verdict.Explanation `json:"explanation,omitempty"`
}

// Explain asks the running daemon about a connection.
func Explain(ctx context.Context, from, to string) (a Answer, err error) {
	err = getPolicy(ctx, "explain?"+url.Values{"from": {from}, "to": {to}}.Encode(), &a)
	return a, err
}

// FetchDrops asks it for the recent drops.
func FetchDrops(ctx context.Context) (d Drops, err error) {
	err = getPolicy(ctx, "drops", &d)
	return d, err
}

func getPolicy(ctx context.Context, path string, answer any) error {
	data, err := get(ctx, "/policy/"+path)
	if errors.Is(err, errNoSuchPath) {
		return Refusal("this daemon does not enforce network policy; turn on networkPolicy, or --network-policy")
	}
	if err != nil {
		return err
	}
	return json.Unmarshal(data, answer)
}
