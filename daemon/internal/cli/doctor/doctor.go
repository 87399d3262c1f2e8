// Package doctor looks for what is wrong with a node's pod network, and says
// how to mend it. It changes nothing, and needs no running daemon.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// The results of a check.
const (
	Passed = "ok"
	Failed = "failed"
	// NotRun: doctor lacks the rights or the facts.
	NotRun = "not-run"
	// NotApplicable: the fault cannot occur with this configuration.
	NotApplicable = "not-applicable"
)

// Report is what doctor found. Fields and checks are only ever added.
type Report struct {
	Node string `json:"node"`
	// OK is false if a check failed.
	OK     bool     `json:"ok"`
	Checks []Result `json:"checks"`
	// Notes are worth knowing, and no fault.
	Notes []string `json:"notes,omitempty"`
}

// Result is one check's.
type Result struct {
	Name   string `json:"name"`
	Result string `json:"result"`
	// Reason says why the check was not run, or not all of it.
	Reason   string   `json:"reason,omitempty"`
	Findings []Listed `json:"findings,omitempty"`
}

// Listed is a finding in a report.
type Listed struct {
	Finding
	// Peer is set if the finding is about one other node.
	Peer string `json:"peer,omitempty"`
}

// Finding is one fault.
type Finding struct {
	Cause string `json:"cause"`
	Fix   string `json:"fix"`
}

// A check returns its findings, and an error if it could not look everywhere.
type check struct {
	name string
	run  func(context.Context, *facts) ([]Finding, error)
}

var errNotApplicable = errors.New("not applicable")

// checks go from causes to symptoms, so the first failure is the place to start.
var checks = []check{
	{"daemon", checkDaemon},
	{"kernel-features", checkKernel},
	{"ip-forwarding", checkForwarding},
	{"kube-proxy", checkProxy},
	{"api-service", checkService},
	{"api-server", checkAPIServer},
	{"rbac", checkRBAC},
	{"conditions", checkConditions},
	{"plugin-binary", checkPlugin},
	{"conflist", checkConflist},
	{"pod-addresses", checkAddresses},
	{"duplicate-addresses", checkDuplicates},
	{"backend-agreement", checkAgreement},
	{"skipped-peers", checkSkipped},
	{"forward-accept", checkForwardAccept},
	{"foreign-firewall", checkForeignFirewall},
	{"pod-to-node", checkPodToNode},
	{"peer-filter", checkPeerFilter},
	{"route-lookups", checkRouteLookups},
	{"pod-egress", checkEgress},
	{"peers-up", checkPeersUp},
	{"tunnel-port", checkTunnelPort},
	{"pod-routes", checkPodRoutes},
	{"path-mtu", checkPathMTU},
	{"dns", checkDNS},
	{"network-policies", checkPolicies},
}

// ErrNoNode means that the machine shows no sign of being a node.
var ErrNoNode = errors.New("this machine is no node of k3snet")

// Run does every check. A running daemon's settings count in place of cfg,
// except that cfg's kubeconfig, if it has one, is used to read from the API.
// dns is the address of the cluster's DNS Service, if it is known.
func Run(ctx context.Context, cfg config.Config, dns netip.Addr) (Report, error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return Report{}, err
	}
	defer conn.Close()
	f, err := gather(ctx, conn, cfg)
	if err != nil {
		return Report{}, err
	}
	f.dns = dns
	report := Report{Node: f.status.Node.Name, OK: true}
	for _, c := range checks {
		var findings []Finding
		err := errNotApplicable
		if f.cfg.Mode != config.ModeDisabled {
			findings, err = c.run(ctx, f)
		}
		r := Result{Name: c.name, Result: Passed}
		for _, finding := range findings {
			r.Findings = append(r.Findings, Listed{finding, f.subjects[finding]})
		}
		if errors.Is(err, errNotApplicable) {
			r.Result = NotApplicable
		} else if err != nil {
			r.Result, r.Reason = NotRun, err.Error()
		}
		if len(findings) > 0 {
			r.Result, report.OK = Failed, false
		}
		report.Checks = append(report.Checks, r)
	}
	report.Notes = secondEngine(f)
	return report, nil
}

// Print writes the failures, what was not run, and a count.
func (r Report) Print(w io.Writer) error {
	const most = 5
	var b strings.Builder
	count := map[string]int{}
	var reasons []string
	notRun := map[string][]string{}
	for _, c := range r.Checks {
		count[c.Result]++
		if c.Result == NotRun {
			if notRun[c.Reason] == nil {
				reasons = append(reasons, c.Reason)
			}
			notRun[c.Reason] = append(notRun[c.Reason], c.Name)
		}
		if c.Result != Failed {
			continue
		}
		fmt.Fprintf(&b, "FAILED %s\n", c.Name)
		for _, f := range c.Findings[:min(most, len(c.Findings))] {
			fmt.Fprintf(&b, "  cause: %s\n  fix:   %s\n", terminal.Plain(f.Cause), terminal.Plain(f.Fix))
		}
		if more := len(c.Findings) - most; more > 0 {
			fmt.Fprintf(&b, "  and %d more; -o json lists all\n", more)
		}
	}
	for _, reason := range reasons {
		fmt.Fprintf(&b, "not run: %s: %s\n", strings.Join(notRun[reason], ", "), terminal.Plain(reason))
	}
	for _, note := range r.Notes {
		fmt.Fprintf(&b, "note: %s\n", terminal.Plain(note))
	}
	if r.OK {
		fmt.Fprintf(&b, "No problems found. Checks passed: %d, not run: %d.\n", count[Passed], count[NotRun])
	} else {
		fmt.Fprintf(&b, "Checks failed: %d, passed: %d, not run: %d.\n", count[Failed], count[Passed], count[NotRun])
	}
	_, err := io.WriteString(w, b.String())
	return err
}
