package smoke

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

var columns = []kind{podToPod, service, hairpin, fullMTU}

// report prints the table and each failure, and returns an error if there was
// one.
func report(out io.Writer, rows []*row) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprint(table, "\nNODE")
	for _, k := range columns {
		_, _ = fmt.Fprint(table, "\t", strings.ToUpper(string(k)))
	}
	var failures []string
	failed := 0
	for _, r := range rows {
		_, _ = fmt.Fprint(table, "\n", r.node)
		for _, k := range columns {
			_, _ = fmt.Fprint(table, "\t", r.cell(k))
		}
		if lines := r.failures(); len(lines) > 0 {
			failed++
			failures = append(failures, lines...)
		}
	}
	_, _ = fmt.Fprint(table, "\n\n")
	_ = table.Flush()
	if _, err := io.WriteString(out, text.String()+strings.Join(failures, "")); err != nil {
		return err
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d nodes failed: `k3snet-daemon doctor` on one of them looks for the cause", failed, len(rows))
	}
	_, err := fmt.Fprintln(out, "All checks passed.")
	return err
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

func (r *row) failures() []string {
	if r.fault != "" {
		return []string{fmt.Sprintf("%s: %s\n", r.node, r.fault)}
	}
	var lines []string
	for i, c := range r.checks {
		if r.reasons[i] != "" {
			lines = append(lines, fmt.Sprintf("%s -> %s, %s (%s): %s\n", r.node, c.Node, c.Kind, c.Addr.Addr(), r.reasons[i]))
		}
	}
	return lines
}
