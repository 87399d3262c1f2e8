package smoke

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/pkg/config"
)

func dualStackRows(n int) []*row {
	var rows []*row
	for i := range n {
		addrs := []netip.Addr{netip.AddrFrom4([4]byte{10, 42, byte(i), 2}), netip.MustParseAddr(fmt.Sprintf("fd00:%x::2", i))}
		rows = append(rows, &row{node: fmt.Sprint("n", i), podIPs: addrs, serviceIPs: addrs, nodeIPs: addrs})
	}
	return rows
}

func planned(rows []*row, i int, skipped map[kind]string) []check {
	t := &test{Options: Options{Egress: make([]string, maxEgress)}, hostPorts: config.HostPorts{Primary: true}, skipped: skipped}
	job := t.plan(rows, i)
	return slices.Concat(job.Checks, job.Later)
}

func TestEveryNodeIsCalledAndEveryReportFits(t *testing.T) {
	for _, n := range []int{1, 2, maxPeers + 1, MaxNodes} {
		rows, callers := dualStackRows(n), map[string]int{}
		for i := range rows {
			checks := planned(rows, i, nil)
			for _, c := range checks {
				if c.Kind == podToPod && c.Addr.Addr().Is6() {
					callers[c.Node]++
				}
			}
			worst, err := json.Marshal(slices.Repeat([]string{strings.Repeat("x", maxReasonSize)}, len(checks)))
			if err != nil || len(worst) > 4096 {
				t.Fatalf("%d nodes: a report may take %d bytes: %v", n, len(worst), err)
			}
		}
		for _, r := range rows {
			if want := min(n, maxPeers+1); callers[r.node] != want {
				t.Errorf("%d nodes: %s has %d callers, want %d", n, r.node, callers[r.node], want)
			}
		}
	}
}

func TestPlanLeavesOutWhatCannotWork(t *testing.T) {
	rows := dualStackRows(2)
	rows[0].podIPs = rows[0].podIPs[:1]
	for _, c := range planned(rows, 0, map[kind]string{hairpin: "off"}) {
		if c.Kind == hairpin || c.Addr.Addr().Is6() {
			t.Errorf("an IPv4 pod with no hairpin is given %+v", c)
		}
	}
}

func report(out io.Writer, rows []*row, skipped map[kind]string) error {
	r := summarise(rows, skipped)
	return errors.Join(r.Print(out), r.err())
}

func TestReportAsTextAndJSON(t *testing.T) {
	checks := []check{{Kind: podToPod}, {Kind: dns, Name: "a"}, {Kind: dns, Name: "b"}}
	r := summarise([]*row{{node: "n1", checks: checks, reasons: []string{"", "", "no answer"}}}, map[kind]string{hostPort: "why"})
	var out strings.Builder
	if err := errors.Join(r.Print(&out), json.NewEncoder(&out).Encode(r)); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"n1 ok 1/1 - - - - - - FAILED 1/2 - -", "Not checked: host port: why",
		`{"ok":false,"causes":["DNS fails from n1"],"nodes":[{"name":"n1","tested":true,`, `"host-port":"why"`,
		`"checks":{"dns":{"passed":1,"failed":1},"pod-to-pod":{"passed":1,"failed":0}},"failures":["n1, DNS (b): no answer"]`,
	} {
		if !strings.Contains(strings.Join(strings.Fields(out.String()), " "), want) {
			t.Errorf("no %s in:\n%s", want, &out)
		}
	}
}

func TestANodeThatRanNothingFails(t *testing.T) {
	var out strings.Builder
	err := report(&out, []*row{{node: "n1", fault: "the Node is not Ready"}}, nil)
	if err == nil || !strings.Contains(out.String(), "n1: the Node is not Ready") || strings.Contains(out.String(), "passed") {
		t.Errorf("got %v and:\n%s", err, &out)
	}
}

func TestFailuresAreSummedUpByTheirCause(t *testing.T) {
	for want, fails := range map[string]func(from string, c check) bool{
		"n1 is the cause: each failed check between pods starts or ends there": func(from string, c check) bool {
			return c.Node != "" && (from == "n1") != (c.Node == "n1")
		},
		"n2 is the cause: each failed check between pods starts or ends there; DNS fails from n2": func(from string, c check) bool {
			return from == "n2" && (c.Kind == hostPort || c.Kind == dns)
		},
		"traffic fails between n0 and n2": func(from string, c check) bool { return from+c.Node == "n0n2" || from+c.Node == "n2n0" },
		"Service fails from all 3 nodes":  func(_ string, c check) bool { return c.Kind == service },
		"DNS fails from all 3 nodes":      func(_ string, c check) bool { return c.Kind == dns },
		"":                                func(string, check) bool { return false },
	} {
		rows := dualStackRows(3)
		for i, r := range rows {
			r.checks = planned(rows, i, nil)
			for _, c := range r.checks {
				r.reasons = append(r.reasons, map[bool]string{true: "no answer"}[fails(r.node, c)])
			}
		}
		if got := strings.Join(causes(rows), "; "); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAnOlderAgentLeavesTheLaterChecksOut(t *testing.T) {
	r := &row{node: "n1", checks: []check{{Kind: podToPod, Node: "n1"}, {Kind: dns}}}
	run, out := &test{skipped: map[kind]string{}}, &strings.Builder{}
	run.record(r, `[""]`)
	if err := report(out, []*row{r}, run.skipped); err != nil || !strings.Contains(out.String(), "Not checked: DNS: the DaemonSet's image") {
		t.Errorf("got %v and:\n%s", err, out)
	}
}

func TestWrongFlagsAreNamed(t *testing.T) {
	for want, o := range map[string]Options{
		`no check "dsn"`:       {Skip: []string{"DNS", "dsn"}},
		`"example.com" is not`: {Egress: []string{"[2001:db8::1]:443", "example.com"}},
		`":80" is not`:         {Egress: []string{":80"}},
		"at most 3":            {Egress: make([]string, 4)},
	} {
		o.Patience, o.HostPort = time.Second, 1
		if err := o.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
