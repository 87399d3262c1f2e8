package smoke

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
)

var columns = slices.Concat(firstKinds, laterKinds)

// unplanned says why a kind that was not skipped can still have no check.
var unplanned = map[kind]string{
	nodePort: "no node has an InternalIP of the Services' families",
	hostPort: "no node has an InternalIP that is among hostPortAddresses",
}

// report prints the table, each failure and what was left out, and returns an
// error if there was a failure.
func report(out io.Writer, rows []*row, skipped map[kind]string) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table, "\nNODE")
	for _, k := range columns {
		_, _ = fmt.Fprint(table, "\t", strings.ToUpper(string(k)))
	}
	var lines []string
	for _, r := range rows {
		_, _ = fmt.Fprint(table, "\n", r.node)
		for _, k := range columns {
			_, _ = fmt.Fprint(table, "\t", r.cell(k))
		}
		lines = append(lines, r.failures()...)
	}
	_, _ = fmt.Fprint(table, "\n\n")
	_ = table.Flush()
	verdict := "All checks passed."
	for _, k := range columns {
		isEmpty := !slices.ContainsFunc(rows, func(r *row) bool { return r.cell(k) != "-" })
		if why := skipped[k]; why != "" || isEmpty {
			lines = append(lines, fmt.Sprintf("Not checked: %s: %s", k, cmp.Or(why, unplanned[k], "it has no address of the pods' families")))
			verdict = "All checks passed that were run."
		}
	}
	found := causes(rows)
	if len(found) == 0 {
		lines = append(lines, verdict)
	}
	for _, line := range lines {
		text.WriteString(terminal.Plain(line) + "\n")
	}
	if _, err := io.WriteString(out, text.String()); err != nil || len(found) == 0 {
		return err
	}
	return fmt.Errorf("%s. `kubectl k3snet doctor` looks for the reason", strings.Join(found, "; "))
}

func (r *row) cell(k kind) string {
	if r.fault != "" {
		return "not run"
	}
	passed, total := 0, 0
	for i, c := range r.checks {
		if c.Kind == k {
			total++
			if r.reasons[i] == "" {
				passed++
			}
		}
	}
	switch {
	case total == 0:
		return "-"
	case passed < total:
		return fmt.Sprintf("FAILED %d/%d", total-passed, total)
	}
	return fmt.Sprintf("ok %d/%d", passed, total)
}

// failure is a check with its reason.
type failure struct {
	check
	reason string
}

func (r *row) failed() (failed []failure) {
	for i, reason := range r.reasons {
		if reason != "" {
			failed = append(failed, failure{r.checks[i], reason})
		}
	}
	return failed
}

func (r *row) failures() []string {
	if r.fault != "" {
		return []string{r.node + ": " + r.fault}
	}
	var lines []string
	for _, f := range r.failed() {
		switch {
		case f.Node == "":
			lines = append(lines, fmt.Sprintf("%s, %s (%s): %s", r.node, f.Kind, f.Name, f.reason))
		case f.Kind == nodePort || f.Kind == hostPort:
			lines = append(lines, fmt.Sprintf("%s -> %s, %s (%s): %s", r.node, f.Node, f.Kind, f.Addr, f.reason))
		default:
			lines = append(lines, fmt.Sprintf("%s -> %s, %s (%s): %s", r.node, f.Node, f.Kind, f.Addr.Addr(), f.reason))
		}
	}
	return lines
}
