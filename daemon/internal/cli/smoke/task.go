package smoke

import (
	"net/netip"
	"time"
)

const (
	agentPort = 8080
	// The kubelet keeps 4096 bytes of a pod's last message, which carries the
	// failures: these limits keep the worst case below that.
	maxPeers      = 5
	maxReasonSize = 110
)

// kind is a column of the table.
type kind string

const (
	podToPod kind = "pod to pod"
	service  kind = "Service"
	hairpin  kind = "hairpin"
	fullMTU  kind = "full MTU"
)

type check struct {
	Kind kind
	// Node runs the pod that should answer.
	Node string
	Pod  string
	Addr netip.AddrPort
}

// task is an agent's argument. With no checks it only answers.
type task struct {
	Checks []check
	// Patience is how long a check is retried: kube-proxy learns of a new
	// pod a moment after it starts.
	Patience time.Duration
}
