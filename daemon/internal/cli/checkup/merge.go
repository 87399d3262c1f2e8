package checkup

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
)

// Report is what was found in the cluster. Fields are only ever added.
type Report struct {
	// OK is false if there is a finding.
	OK bool `json:"ok"`
	// Examined counts the nodes on which doctor ran.
	Examined int        `json:"examined"`
	Findings []*Finding `json:"findings"`
	NotRun   []*Remark  `json:"notRun"`
	Notes    []*Remark  `json:"notes"`

	// ByNode has each node's own report.
	ByNode map[string][]byte `json:"-"`
}

// Finding is one cause.
type Finding struct {
	Check string `json:"check"`
	// Nodes are those on which the check failed. Cause and Fix are in the words of the first.
	Nodes []string `json:"nodes,omitempty"`
	Cause string   `json:"cause"`
	Fix   string   `json:"fix"`
	// Effects are other checks' findings that follow from it, one for each check.
	Effects []*Remark `json:"effects,omitempty"`
}

// Remark is something that several nodes say.
type Remark struct {
	Check string   `json:"check,omitempty"`
	Nodes []string `json:"nodes,omitempty"`
	Text  string   `json:"text"`
}

// podTraffic stands for the findings of the check "conditions" that are about that condition.
const podTraffic = "PodTraffic"

var (
	blocksPods  = []string{"kernel-features", "ip-forwarding", "forward-accept", "foreign-firewall", "route-lookups"}
	blocksPeers = slices.Concat([]string{"daemon", "settings"}, blocksPods, []string{"peers-up", "tunnel-port", "pod-routes"})

	// explainedBy has the checks that find symptoms, and for each those whose findings can be the cause.
	explainedBy = map[string][]string{
		"peers-up": blocksPeers, "tunnel-port": blocksPeers, "pod-routes": blocksPeers,
		"skipped-peers":     {"daemon"},
		"backend-agreement": {"settings", "backend-agreement"},
		"api-service":       {"api-service", "kube-proxy"},
		"dns":               slices.Concat(blocksPeers, []string{"kube-proxy"}),
		podTraffic:          slices.Concat(blocksPods, []string{"pod-egress"}),
	}
)

// An item is one finding of one node.
type item struct {
	Finding
	on overview.Node
	// peer is the node that it is about, if that is another.
	peer string
}

// kind is the key of explainedBy.
func (i item) kind() string {
	if i.Check == "conditions" && strings.HasPrefix(i.Cause, podTraffic+":") {
		return podTraffic
	}
	return i.Check
}

// A root is a check that has failed because of a node, or with no node because of the cluster.
type root struct{ node, check string }

type merger struct {
	Evidence
	report Report
	roots  map[root]*Finding
	alike  map[string]*Finding
}

// Merge makes one finding of each cause.
func Merge(e Evidence) Report {
	m := &merger{Evidence: e, roots: map[root]*Finding{}, alike: map[string]*Finding{}}
	m.report = Report{Findings: []*Finding{}, NotRun: []*Remark{}, Notes: []*Remark{}, ByNode: map[string][]byte{}}
	m.clusterFindings()
	var items []item
	for _, d := range e.Nodes {
		items = append(items, m.itemsOf(d)...)
	}
	// Causes go before symptoms, and the node that most others blame before the rest.
	blame := map[string]int{}
	for _, i := range items {
		blame[i.peer]++
	}
	rank := func(i item) int {
		switch {
		case explainedBy[i.kind()] == nil:
			return 0
		case i.Check == "dns":
			return 3
		case i.peer == "":
			return 1
		}
		return 2
	}
	slices.SortStableFunc(items, func(a, b item) int { return cmp.Or(rank(a)-rank(b), blame[b.peer]-blame[a.peer]) })
	for _, i := range items {
		m.place(i)
	}
	m.report.OK = len(m.report.Findings) == 0
	return m.report
}

// itemsOf returns a node's findings, and files the rest of what it says.
func (m *merger) itemsOf(d Diagnosis) (items []item) {
	name := d.Node.Name
	if d.Err != nil {
		fix := "run this again, with a longer --node-timeout if the node is slow"
		return []item{{Finding: Finding{Check: "doctor", Cause: "doctor could not be run: " + d.Err.Error(), Fix: fix}, on: d.Node}}
	}
	m.report.Examined++
	m.report.ByNode[name] = d.Raw
	for _, note := range d.Notes {
		remark(&m.report.Notes, func(r *Remark) bool { return r.Text == note }, "", note, name)
	}
	for _, c := range d.Checks {
		for _, f := range c.Findings {
			// The survey has kept any complaint about such a peer but that it waits.
			stillFaulty := slices.ContainsFunc(d.Node.Status.FaultyPeers, func(p brief.Peer) bool { return p.Name == f.Peer })
			switch {
			case c.Name == "skipped-peers" && m.Survey.LeftOut[f.Peer] && !stillFaulty:
			case c.Name == "dns" && m.DNSPolicy != "":
				m.skip(c.Name, "the NetworkPolicy "+m.DNSPolicy+" may keep nodes from the DNS; kubectl k3snet smoke-test asks from pods", name)
			default:
				items = append(items, item{Finding{Check: c.Name, Cause: f.Cause, Fix: f.Fix}, d.Node, f.Peer})
			}
		}
		// A node that enforces no policies may not list them, but the caller has.
		switch policies := m.Policies; {
		case c.Result != "not-run":
		case c.Name != "network-policies":
			m.skip(c.Name, c.Reason, name)
		case policies.Count > 0:
			items = append(items, item{on: d.Node, Finding: Finding{
				Check: c.Name,
				Cause: fmt.Sprintf("the cluster has network policies (%d), such as %s, and nothing seems to enforce them",
					policies.Count, policies.Example),
				Fix: "set networkPolicy to true (in the chart, config.networkPolicy); networkPolicyAudit shows first what they would drop",
			}})
		case policies.Err != nil:
			m.skip(c.Name, policies.Err.Error(), name)
		}
	}
	return items
}

func (m *merger) place(i item) {
	key := i.Check + " " + overview.Gist(i.Cause, i.on)
	switch {
	case i.Check == "path-mtu":
		key = i.Check + " " + i.Fix
	case i.Check == "peer-filter", i.Check == "duplicate-addresses":
		key = i.Check + " " + i.Cause
	case i.peer != "":
		key = i.Check + " about " + i.peer
	}
	if m.alike[key] == nil {
		if cause := m.causeOf(i); cause != nil {
			remark(&cause.Effects, func(r *Remark) bool { return r.Check == i.Check }, i.Check, i.Cause, i.on.Name)
			return
		}
		m.alike[key] = m.add(i.Finding)
	}
	f := m.alike[key]
	if !slices.Contains(f.Nodes, i.on.Name) {
		f.Nodes = append(f.Nodes, i.on.Name)
	}
	at := root{cmp.Or(i.peer, i.on.Name), i.Check}
	m.roots[at] = cmp.Or(m.roots[at], f)
}

// causeOf looks at the far end of what has failed, then at the node itself, and then at the cluster.
func (m *merger) causeOf(i item) *Finding {
	places := []string{i.on.Name, ""}
	if i.peer != "" {
		places = slices.Insert(places, 0, i.peer)
	} else if i.Check == "dns" {
		places = slices.Concat(m.DNS.Nodes, places)
	}
	for _, node := range places {
		for _, check := range explainedBy[i.kind()] {
			if f := m.roots[root{node, check}]; f != nil {
				return f
			}
		}
	}
	return nil
}

func (m *merger) add(f Finding, nodes ...string) *Finding {
	f.Nodes = slices.Clone(nodes)
	m.report.Findings = append(m.report.Findings, &f)
	for _, node := range nodes {
		m.roots[root{node, f.Check}] = &f
	}
	return &f
}

func (m *merger) skip(check, reason string, nodes ...string) {
	gist := overview.Gist(reason, overview.Node{})
	same := func(r *Remark) bool { return r.Check == check && overview.Gist(r.Text, overview.Node{}) == gist }
	remark(&m.report.NotRun, same, check, reason, nodes...)
}

// remark adds nodes to the remark that is the same, which it makes if there is none.
func remark(list *[]*Remark, same func(*Remark) bool, check, text string, nodes ...string) {
	i := slices.IndexFunc(*list, same)
	if i < 0 {
		i, *list = len(*list), append(*list, &Remark{Check: check, Text: text})
	}
	for _, node := range nodes {
		if r := (*list)[i]; !slices.Contains(r.Nodes, node) {
			r.Nodes = append(r.Nodes, node)
		}
	}
}
