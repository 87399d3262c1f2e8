package smoke

import (
	"net/netip"
	"strings"
	"time"
)

const (
	agentPort = 8080
	// guardedPort answers too, unless a policy keeps callers off it.
	guardedPort = 8081
	// The kubelet keeps 4096 bytes of a pod's last message, which carries the
	// failures: these limits keep the worst case below that.
	maxPeers      = 5
	maxEgress     = 3
	maxReasonSize = 80
)

// kind is a column of the table.
type kind string

const (
	podToPod kind = "pod to pod"
	service  kind = "Service"
	hairpin  kind = "hairpin"
	fullMTU  kind = "full MTU"
	nodePort kind = "NodePort"
	hostPort kind = "host port"
	policy   kind = "policy"
	dns      kind = "DNS"
	api      kind = "API"
	egress   kind = "egress"
)

var (
	// firstKinds are those that the agent of every release knows.
	firstKinds = []kind{podToPod, service, hairpin, fullMTU}
	laterKinds = []kind{nodePort, hostPort, policy, dns, api, egress}
)

// word is the kind's name for --skip.
func (k kind) word() string { return strings.ReplaceAll(strings.ToLower(string(k)), " ", "-") }

type check struct {
	Kind kind
	// Node runs the pod that should answer. It is empty for a check that leaves the test's pods.
	Node string
	Pod  string
	Addr netip.AddrPort
	// Name stands in for Addr in such a check.
	Name string `json:",omitempty"`
}

// task is an agent's argument. With no checks it only answers. Its report has a
// reason for each check, which is empty for one that has passed.
type task struct {
	// Checks are of firstKinds. An older agent ignores Later, and so its report is shorter.
	Checks, Later []check
	// Patience is how long a check is retried: kube-proxy learns of a new
	// pod a moment after it starts.
	Patience time.Duration
}
