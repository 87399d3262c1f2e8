// Package command holds what k3snet-daemon and kubectl-k3snet share: the
// commands that act on a whole cluster, the flag -o, and the kinds of error.
// It builds for every system that kubectl runs on.
package command

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/version"
)

// UsageError is the user's to correct. It exits 2, where other errors exit 1.
type UsageError struct{ Err error }

func (e UsageError) Error() string { return e.Err.Error() }

// ErrReported exits 1 with no further word.
var ErrReported = errors.New("reported")

// NoArgs is for a command's Args.
func NoArgs(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return UsageError{fmt.Errorf("%s takes no argument, but got %q", cmd.Name(), args[0])}
	}
	return nil
}

// Unknown is the error for a word that is none of root's commands.
func Unknown(root *cobra.Command, word string) error {
	root.SuggestionsMinimumDistance = 2
	hint := "--help lists them"
	if near := root.SuggestionsFor(word); len(near) > 0 {
		hint = "did you mean " + near[0] + "?"
	}
	return UsageError{fmt.Errorf("there is no command %q; %s", word, hint)}
}

// Version is the command that prints this program's.
func Version() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print the version", Args: NoArgs, Run: func(cmd *cobra.Command, _ []string) {
		_, _ = fmt.Fprintln(cmd.OutOrStdout(), version.String())
	}}
}

// Connect returns a client with the caller's credentials, and the namespace that k3snet is in.
type Connect func(context.Context) (api *kube.Client, namespace string, err error)

// runsPods adds the flag of a command that runs pods in the caller's cluster,
// and returns the function that connects and sets namespace.
func runsPods(cmd *cobra.Command, connect Connect, namespace *string, timeout *time.Duration) func() (*kube.Client, error) {
	cmd.Flags().DurationVar(timeout, "timeout", 2*time.Minute, "how long each step waits for pods")
	return func() (api *kube.Client, err error) {
		if *timeout <= 0 {
			return nil, UsageError{errors.New("--timeout must be positive")}
		}
		api, *namespace, err = connect(cmd.Context())
		return api, err
	}
}

// Output is the flag -o, of text or JSON.
type Output string

// OutputFlag adds it to cmd.
func OutputFlag(cmd *cobra.Command) *Output {
	format := Output("text")
	cmd.Flags().VarP(&format, "output", "o", "the format")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp))
	return &format
}

func (o *Output) String() string { return string(*o) }

// Type is for the help.
func (*Output) Type() string { return "text|json" }

// Set reads the flag.
func (o *Output) Set(text string) error {
	*o = Output(strings.ToLower(text))
	if *o != "text" && *o != "json" {
		return fmt.Errorf("there is no output format %q; choose text or json", text)
	}
	return nil
}

// JSON reports whether that was chosen.
func (o *Output) JSON() bool { return *o == "json" }

// Write writes value as JSON, or else calls asText.
func (o *Output) Write(w io.Writer, value any, asText func(io.Writer) error) error {
	if !o.JSON() {
		return asText(w)
	}
	return WriteJSON(w, value)
}

// WriteJSON writes value, indented.
func WriteJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
