package overview

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/phrase"
)

// Report is the cluster's status. Fields are only ever added.
type Report struct {
	// OK is false if there is a problem.
	OK       bool      `json:"ok"`
	Problems []Problem `json:"problems"`
	Nodes    []Node    `json:"nodes"`

	// LeftOut has the cluster's nodes that are meant to be without k3snet.
	LeftOut map[string]bool `json:"-"`
}

// State is a node's, in one word.
type State string

// The states of a node whose daemon has answered.
const (
	Healthy State = "ok"
	// Faulty: a problem lies with this node. One that only fails to reach such a node is Healthy.
	Faulty  State = "faulty"
	Unready State = "not-ready"
	// Flannel: the node is still flannel's. k3snet may be waiting on it.
	Flannel State = "flannel"
)

// The states of a node that could not be asked. NoPod alone is no problem.
const (
	NoPod     State = "no-pod"
	Missing   State = "missing"
	Down      State = "down"
	Stopped   State = "stopped"
	Forbidden State = "forbidden"
	Silent    State = "silent"
)

var adviceFor = map[State]string{
	Missing:   "Install k3snet; if it is installed, see whether the DaemonSet tolerates the node's taints",
	Down:      "Start the node or its kubelet, or delete the Node if the machine is gone",
	Stopped:   "kubectl k3snet bundle collects the pod's logs",
	Forbidden: "Ask for the verbs get and create on pods/exec in k3snet's namespace",
	Silent:    "Check that kubectl exec works on that node, and read the pod's log",
}

// Node is what is known of one.
type Node struct {
	Name  string `json:"name"`
	State State  `json:"state"`
	// Note says why it is in that state.
	Note string `json:"note,omitempty"`
	// NotReady is the kubelet's complaint.
	NotReady string `json:"notReady,omitempty"`
	Pod      string `json:"pod,omitempty"`
	// Status is the daemon's answer, if there is one.
	Status *brief.Status `json:"status,omitempty"`
}

// The kinds of problem.
const (
	OfDaemon    = "daemon"
	OfCondition = "condition"
	OfPeers     = "peers"
	OfNode      = "node"
	OfRollout   = "rollout"
)

// Problem is one cause, however many nodes show it.
type Problem struct {
	Kind string `json:"kind"`
	// Nodes are those that it lies with.
	Nodes []string `json:"nodes,omitempty"`
	// Text is a whole sentence, and Cause the same without the nodes' names.
	Text   string `json:"text"`
	Cause  string `json:"cause"`
	Advice string `json:"advice,omitempty"`
}

// Summarise finds the problems, and gives each node that answered its state. daemonSet may be nil.
func Summarise(nodes []Node, daemonSet *kube.DaemonSet) Report {
	problems := slices.Concat(ownProblems(nodes), peerProblems(nodes))
	first := map[string]string{}
	for _, p := range problems {
		for _, name := range p.Nodes {
			first[name] = cmp.Or(first[name], p.Cause)
		}
	}
	nodes = append([]Node{}, nodes...)
	answers := 0
	for i := range nodes {
		n := &nodes[i]
		if n.Status == nil {
			continue
		}
		answers++
		n.Note = first[n.Name]
		switch {
		case n.State == Flannel:
		case !n.Status.Ready:
			n.State = Unready
		case n.Note != "":
			n.State = Faulty
		default:
			n.State = Healthy
		}
	}
	add := func(kind, text, advice string) { problems = append(problems, Problem{kind, nil, text, text, advice}) }
	if unfinished := rollout(daemonSet, len(problems) > 0); unfinished != "" {
		add(OfRollout, unfinished, "")
	}
	if answers == 0 && len(problems) == 0 {
		add(OfDaemon, "no node has a pod of k3snet, so none could be asked", "Give --namespace if k3snet's pods are elsewhere")
	}
	return Report{OK: len(problems) == 0, Problems: append([]Problem{}, problems...), Nodes: nodes}
}

// rollout says how far one has come, if it is not done. Pods that are not ready need no word once something explains them.
func rollout(d *kube.DaemonSet, explained bool) string {
	switch {
	case d == nil:
	case d.Status.ObservedGeneration < d.Generation:
		return "a rollout is about to begin"
	case d.Status.UpdatedNumberScheduled < d.Status.DesiredNumberScheduled:
		return fmt.Sprintf("the rollout has reached %d of %d nodes", d.Status.UpdatedNumberScheduled, d.Status.DesiredNumberScheduled)
	case d.Status.NumberReady < d.Status.DesiredNumberScheduled && !explained:
		return fmt.Sprintf("%d of k3snet's %d pods are ready", d.Status.NumberReady, d.Status.DesiredNumberScheduled)
	}
	return ""
}

// ownProblems are those that nodes have by themselves.
func ownProblems(nodes []Node) (problems []Problem) {
	index := map[string]int{}
	for _, n := range nodes {
		found := 0
		add := func(kind, cause, advice string) {
			key := Gist(cause, n)
			if _, known := index[key]; !known {
				index[key], problems = len(problems), append(problems, Problem{Kind: kind, Cause: cause, Advice: advice})
			}
			p := &problems[index[key]]
			p.Nodes = append(p.Nodes, n.Name)
			found++
		}
		if advice := adviceFor[n.State]; advice != "" {
			add(OfDaemon, n.Note, advice)
		}
		if s := n.Status; s != nil {
			for _, c := range s.Faults {
				if aboutPeers := c.Name == "Peers" || c.Name == "PeerProbes"; !aboutPeers || len(s.FaultyPeers) == 0 {
					add(OfCondition, c.Name+": "+c.Message, c.Advice)
				}
			}
			if !s.Ready && found == 0 {
				add(OfCondition, "the daemon is not ready yet", "")
			}
		}
		if n.NotReady != "" && found == 0 {
			add(OfNode, n.NotReady, "")
		}
	}
	for i, p := range problems {
		problems[i].Text = phrase.Names(p.Nodes) + ": " + p.Cause
	}
	return problems
}

var word = regexp.MustCompile(`[\w:./-]*\w(::/\d+)?`)

// Gist returns a node's text without its name, its pod's and all addresses. It is the same where the cause is.
func Gist(text string, n Node) string {
	return word.ReplaceAllStringFunc(text, func(w string) string {
		host, _, _ := strings.Cut(w, "/")
		_, noAddr := netip.ParseAddr(host)
		_, noAddrPort := netip.ParseAddrPort(host)
		switch {
		case w == n.Name, noAddr == nil, noAddrPort == nil:
			return "*"
		case n.Pod != "":
			return strings.ReplaceAll(w, n.Pod, "*")
		}
		return w
	})
}
