package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/bundle"
	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
)

func bundleCommand(s *session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bundle",
		Short: "Collect what a report of a fault needs into one archive",
		Long: "Collect status, doctor, Events, logs, links, routes, rules and settings into one archive.\n" +
			"It holds names and addresses, but no private key, password or token.",
	}
	format := command.OutputFlag(cmd)
	given := cmd.Flags().StringP("file", "f", "", "the archive, which must not exist (default k3snet-bundle-TIME.tar.gz)")
	_ = cmd.MarkFlagFilename("file")
	return onNodes(s, cmd, doctorPatience, func(c *remote.Cluster, scope overview.Scope) error {
		name := cmp.Or(*given, "k3snet-bundle-"+time.Now().UTC().Format("20060102-150405")+".tar.gz")
		file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if errors.Is(err, fs.ErrExist) {
			return command.UsageError{Err: fmt.Errorf("%s exists: remove it, or give another --file", name)}
		} else if err != nil {
			return err
		}
		contents, err := bundle.Write(cmd.Context(), c, scope, file)
		if err := errors.Join(err, file.Close()); err != nil {
			return errors.Join(err, os.Remove(name))
		}
		summary := struct {
			File string `json:"file"`
			bundle.Contents
		}{name, contents}
		return format.Write(cmd.OutOrStdout(), summary, func(w io.Writer) error {
			const most = 10
			for _, missing := range contents.Missing[:min(most, len(contents.Missing))] {
				_, _ = fmt.Fprintln(w, "missing:", terminal.Plain(missing))
			}
			_, err := fmt.Fprintf(w, "Wrote %s. Nodes: %d, files: %d, missing: %d.\n", name, contents.Nodes, contents.Files, len(contents.Missing))
			return err
		})
	})
}
