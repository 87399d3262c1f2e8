package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/doctor"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/config"
)

// errReported exits 1 with no further word.
var errReported = errors.New("reported")

// output is the flag -o, of text or JSON.
type output string

func (o *output) String() string { return string(*o) }
func (*output) Type() string     { return "text|json" }

func (o *output) Set(text string) error {
	*o = output(strings.ToLower(text))
	if *o != "text" && *o != "json" {
		return fmt.Errorf("there is no output format %q; choose text or json", text)
	}
	return nil
}

func (o *output) write(w io.Writer, value any, asText func(io.Writer) error) error {
	if *o != "json" {
		return asText(w)
	}
	return writeJSON(w, value)
}

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func outputFlag(cmd *cobra.Command) *output {
	format := output("text")
	cmd.Flags().VarP(&format, "output", "o", "the format")
	return &format
}

// unanswered says what to do when a question to the daemon has failed.
func unanswered(err error) error {
	if _, refused := errors.AsType[status.Refusal](err); refused {
		return errors.New(terminal.Plain(err.Error()))
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as root", err)
	}
	return fmt.Errorf("the daemon is not running on this node, or does not answer (%w); k3snet-daemon doctor works without it", err)
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show this node, its peers and its pods", Args: noArgs}
	format := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := status.Fetch(cmd.Context())
		if err != nil {
			return unanswered(err)
		}
		return format.write(cmd.OutOrStdout(), status, func(w io.Writer) error { return doctor.PrintStatus(w, status) })
	}
	return cmd
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for faults on this node, and print their cause and fix",
		Long: "Look for faults on this node, and print their cause and fix. It exits 1 if it finds one.\n" +
			"It takes the settings of the running daemon. If that is down, give doctor the daemon's flags.\n" +
			"With a --kubeconfig that may list NetworkPolicies, it also checks that something enforces them.",
	}
	format := outputFlag(cmd)
	return withConfig(cmd, func(cfg *config.Config) error {
		report, err := doctor.Run(cmd.Context(), *cfg)
		if err != nil {
			return err
		}
		if err := format.write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return errReported
	})
}
