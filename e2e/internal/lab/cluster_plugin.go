package lab

// Plugin runs "kubectl k3snet args..." as an administrator would, away from the nodes.
func (c *Cluster) Plugin(args ...string) (Result, error) {
	c.T.Helper()
	return c.API.Exec(Cmd{Args: append([]string{Binary(c.T, "kubectl-k3snet")}, args...), Env: c.AdminEnv()})
}
