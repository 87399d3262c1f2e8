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

// Report is the outcome. Its maps have the checks under their names for --skip. Fields are only ever added.
type Report struct {
	// OK is false if a check failed, or a node could not be tested.
	OK bool `json:"ok"`
	// Skipped says why nothing was tested.
	Skipped string   `json:"skipped,omitempty"`
	Causes  []string `json:"causes"`
	Nodes   []Node   `json:"nodes"`
	// NotChecked says why a check was left out.
	NotChecked map[string]string `json:"notChecked"`
}

// Node is the outcome of the checks that started on one.
type Node struct {
	Name string `json:"name"`
	// Tested is false if they did not run, and then Failures says why.
	Tested   bool             `json:"tested"`
	Checks   map[string]Count `json:"checks"`
	Failures []string         `json:"failures,omitempty"`
}

// Count is that of one kind of check.
type Count struct {
	Passed int `json:"passed"`
	Failed int `json:"failed"`
}

func summarise(rows []*row, skipped map[kind]string) Report {
	found := causes(rows)
	report := Report{OK: len(found) == 0, Causes: append([]string{}, found...), Nodes: []Node{}, NotChecked: map[string]string{}}
	for _, r := range rows {
		n := Node{Name: r.node, Tested: r.fault == "", Checks: map[string]Count{}, Failures: r.failures()}
		for i, reason := range r.reasons {
			word := r.checks[i].Kind.word()
			count := n.Checks[word]
			if reason == "" {
				count.Passed++
			} else {
				count.Failed++
			}
			n.Checks[word] = count
		}
		report.Nodes = append(report.Nodes, n)
	}
	for _, k := range columns {
		isEmpty := len(rows) > 0 && !slices.ContainsFunc(report.Nodes, func(n Node) bool { return n.cell(k) != "-" })
		if why := skipped[k]; why != "" || isEmpty {
			report.NotChecked[k.word()] = cmp.Or(why, unplanned[k], "it has no address of the pods' families")
		}
	}
	return report
}

// err names the causes, if there was a failure.
func (r Report) err() error {
	if r.OK {
		return nil
	}
	return fmt.Errorf("%s. `kubectl k3snet doctor` looks for the reason", strings.Join(r.Causes, "; "))
}

// Print writes the table, each failure and what was left out.
func (r Report) Print(out io.Writer) error {
	if r.Skipped != "" {
		_, err := fmt.Fprintln(out, "Skipped:", r.Skipped)
		return err
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table, "\nNODE")
	for _, k := range columns {
		_, _ = fmt.Fprint(table, "\t", strings.ToUpper(string(k)))
	}
	var lines []string
	for _, n := range r.Nodes {
		_, _ = fmt.Fprint(table, "\n", n.Name)
		for _, k := range columns {
			_, _ = fmt.Fprint(table, "\t", n.cell(k))
		}
		lines = append(lines, n.Failures...)
	}
	_, _ = fmt.Fprint(table, "\n\n")
	_ = table.Flush()
	verdict := "All checks passed."
	for _, k := range columns {
		if why := r.NotChecked[k.word()]; why != "" {
			lines = append(lines, fmt.Sprintf("Not checked: %s: %s", k, why))
			verdict = "All checks passed that were run."
		}
	}
	if r.OK {
		lines = append(lines, verdict)
	}
	for _, line := range lines {
		text.WriteString(terminal.Plain(line) + "\n")
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func (n Node) cell(k kind) string {
	switch c := n.Checks[k.word()]; {
	case !n.Tested:
		return "not run"
	case c.Failed > 0:
		return fmt.Sprintf("FAILED %d/%d", c.Failed, c.Failed+c.Passed)
	case c.Passed > 0:
		return fmt.Sprintf("ok %d/%[1]d", c.Passed)
	}
	return "-"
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
