package checkup

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/phrase"
)

// Evidence is all that was gathered.
type Evidence struct {
	Survey   overview.Report
	Nodes    []Diagnosis
	API, DNS Service
	// DNSPolicy names one that can shut a node's question out while pods get their answers.
	DNSPolicy string
	Policies  struct {
		Count   int
		Example string
		Err     error
	}
}

// Diagnosis is what "k3snet-daemon doctor -o json" says on one node, in any version.
type Diagnosis struct {
	Checks []Check
	Notes  []string

	Node overview.Node `json:"-"`
	Raw  []byte        `json:"-"`
	Err  error         `json:"-"`
}

// Check is the result of one on a node.
type Check struct {
	Name, Result, Reason string
	Findings             []struct{ Cause, Fix, Peer string }
}

// Service is one that the cluster depends on.
type Service struct {
	Name    string
	Address netip.Addr
	// Ready counts its endpoints that are, and Nodes has the nodes of all.
	Ready int
	Nodes []string
	Err   error
}

// clusterFindings adds what no single node can see.
func (m *merger) clusterFindings() {
	for _, p := range m.Survey.Problems {
		if p.Kind == overview.OfDaemon || p.Kind == overview.OfNode {
			m.add(Finding{Check: p.Kind, Cause: p.Cause, Fix: p.Advice}, p.Nodes...)
		}
	}
	for _, n := range m.Survey.Nodes {
		if n.Status == nil && (n.State == overview.NoPod || n.State == overview.Flannel) {
			m.skip("all", n.Note, n.Name)
		}
	}
	m.versionsAndSettings()
	m.endpoints("api-service", m.API, "the API's Service", "check the API servers' --advertise-address and logs")
	m.endpoints("dns", m.DNS, "the cluster's DNS", "see why with: kubectl -n kube-system describe pods -l k8s-app=kube-dns")
}

func (m *merger) endpoints(check string, s Service, what, fix string) {
	if s.Err != nil {
		m.skip(check, s.Err.Error())
	} else if s.Ready == 0 {
		m.roots[root{"", check}] = m.add(Finding{Check: check, Cause: what + " has no ready endpoint", Fix: fix})
	}
}

func (m *merger) versionsAndSettings() {
	const fix = "let the rollout finish; if it has stopped, kubectl k3snet status says at which node, and why"
	versions := map[string][]string{}
	// Versions differ in their keys, so settings are compared within one.
	settings := map[string]map[string]map[string]string{}
	for _, n := range m.Survey.Nodes {
		if s := n.Status; s != nil {
			versions[s.Version] = append(versions[s.Version], n.Name)
			if settings[s.Version] == nil {
				settings[s.Version] = map[string]map[string]string{}
			}
			if s.Settings != "" {
				settings[s.Version][n.Name] = flatten(s.Settings)
			}
		}
	}
	if len(versions) > 1 {
		m.add(Finding{Check: "versions", Cause: "the daemons' versions differ: " + split(versions), Fix: fix})
	}
	var differences []string
	for _, version := range slices.Sorted(maps.Keys(settings)) {
		differences = append(differences, differing(settings[version])...)
	}
	if len(differences) > 0 {
		m.roots[root{"", "settings"}] = m.add(Finding{
			Check: "settings", Cause: "the daemons' settings differ: " + strings.Join(differences, "; "),
			Fix: "a daemon reads its file only when it starts, so restart those with the old settings, or " + fix,
		})
	}
}

// differing describes each key that has not the same value on all nodes.
func differing(byNode map[string]map[string]string) (differences []string) {
	keys := map[string]string{}
	for _, settings := range byNode {
		maps.Copy(keys, settings)
	}
	names := slices.Sorted(maps.Keys(byNode))
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		values := map[string][]string{}
		for _, name := range names {
			value, given := byNode[name][key]
			if !given {
				value = "not set"
			}
			values[value] = append(values[value], name)
		}
		if len(values) > 1 {
			differences = append(differences, key+" is "+split(values))
		}
	}
	return differences
}

// split says which nodes have which value, the rarest first.
func split(nodes map[string][]string) string {
	values := slices.Sorted(maps.Keys(nodes))
	slices.SortStableFunc(values, func(a, b string) int { return len(nodes[a]) - len(nodes[b]) })
	for i, value := range values {
		values[i] = value + " on " + phrase.Names(nodes[value])
	}
	return strings.Join(values, ", and ")
}

// flatten returns the versioned file's values by their dotted keys.
func flatten(file string) map[string]string {
	var top map[string]any
	_ = yaml.Unmarshal([]byte(file), &top) // what cannot be read shows as not set
	flat := map[string]string{}
	for key, value := range top {
		section, nested := value.(map[string]any)
		if !nested {
			flat[key] = fmt.Sprint(value)
		}
		for leaf, value := range section {
			flat[key+"."+leaf] = fmt.Sprint(value)
		}
	}
	return flat
}
