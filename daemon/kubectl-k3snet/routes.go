package main

import (
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/pkg/config"
)

func routesCommand(s *session) *cobra.Command {
	cmd, run := command.Routes()
	cmd.Long += "\nIt takes the settings from k3snet's ConfigMap, or the defaults before that is applied."
	cmd.Args = command.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		api, namespace, err := s.connect(cmd.Context())
		if err != nil {
			return err
		}
		var settings kube.ConfigMap
		err = api.Get(cmd.Context(), kube.Path(namespace, "configmaps", remote.Name), &settings)
		if kube.Code(err) == http.StatusNotFound {
			cmd.PrintErrf("There is no ConfigMap %s/%s, so the default settings hold.\n", namespace, remote.Name)
		} else if err != nil {
			return err
		}
		cfg, err := config.Parse([]byte(settings.Data["config.yaml"]))
		if err != nil {
			return fmt.Errorf("the ConfigMap %s/%s: %w", namespace, remote.Name, err)
		}
		return run(&cfg, func() (*kube.Client, error) { return api, nil })
	}
	return cmd
}
