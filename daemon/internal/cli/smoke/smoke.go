// Package smoke tests a cluster's pod network from inside real pods. Results
// come back in the pods' status, so the test needs no path from the API server
// to a pod or a kubelet.
package smoke

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/fleet"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/pkg/config"
)

// MaxNodes bounds the load of one run: each node costs two pods and a Service.
const MaxNodes = 100

const (
	slotLabel = "k3snet.io/slot"
	// One Service per node leads to its server by one port, and back to its
	// client by the other.
	serverPort, clientPort = 80, 81
)

// Options steer Run.
type Options struct {
	Namespace, Selector string
	Force               bool
	// Timeout bounds each wait for pods; Patience, the retries of a check.
	Timeout, Patience time.Duration
}

// row is one node's part in the test.
type row struct {
	node           string
	server, client string
	podIPs         []netip.Addr
	serviceIPs     []netip.Addr
	checks         []check
	reasons        []string
	// fault says why the node's checks did not run.
	fault string
}

type test struct {
	*fleet.Fleet
	Options
	rows    []*row
	hairpin bool
}

// Run tests the cluster, prints progress and a table, and cleans up.
func Run(ctx context.Context, client *kube.Client, o Options, out io.Writer) (err error) {
	f, err := fleet.Open(ctx, client, o.Namespace, "smoke", out,
		kube.Right{Verb: "get", Resource: "configmaps", Namespace: o.Namespace},
		kube.Right{Verb: "create", Resource: "services", Namespace: o.Namespace},
		kube.Right{Verb: "list", Resource: "services", Namespace: o.Namespace},
		kube.Right{Verb: "delete", Resource: "services", Namespace: o.Namespace})
	if err != nil {
		return err
	}
	t := &test{Fleet: f, Options: o}
	cfg, err := t.config(ctx)
	if err != nil {
		return err
	}
	if cfg.Mode != config.ModeK3snet && !o.Force {
		t.Say("Skipped: in mode %s the pods' network is not k3snet's alone. Give --force to test it anyway.", cfg.Mode)
		return nil
	}
	t.hairpin = cfg.HairpinMode != "none"
	nodes, err := f.Nodes(ctx, o.Selector)
	switch {
	case err != nil:
		return err
	case len(nodes) == 0:
		return errors.New("no node matches both the DaemonSet and --selector")
	case len(nodes) > MaxNodes:
		return fmt.Errorf("one run takes at most %d nodes, and there are %d: choose some with --selector", MaxNodes, len(nodes))
	}
	for i, node := range nodes {
		r := &row{node: node.Name, server: f.NameFor("server", i), client: f.NameFor("client", i)}
		if !node.Ready() {
			r.fault = "the Node is not Ready"
		}
		t.rows = append(t.rows, r)
	}
	defer func() {
		t.Say("Cleaning up")
		err = errors.Join(err, f.Clean(ctx, "services", "pods"))
	}()
	if err := t.startServers(ctx); err != nil {
		return err
	}
	if err := t.runClients(ctx); err != nil {
		return err
	}
	return report(out, t.rows)
}

func (t *test) config(ctx context.Context) (config.Config, error) {
	var configMap kube.ConfigMap
	if err := t.Client.Get(ctx, t.Path("configmaps", fleet.Name), &configMap); err != nil {
		return config.Config{}, fmt.Errorf("read k3snet's configuration: %w", err)
	}
	cfg, err := config.Parse([]byte(configMap.Data["config.yaml"]))
	if err != nil {
		return cfg, fmt.Errorf("this version cannot read the ConfigMap %s: %w", fleet.Name, err)
	}
	return cfg, nil
}

func (t *test) faultless() []*row {
	return slices.DeleteFunc(slices.Clone(t.rows), func(r *row) bool { return r.fault != "" })
}

func (t *test) startServers(ctx context.Context) error {
	rows := t.faultless()
	t.Say("Starting a server pod and a Service for each of %d nodes", len(rows))
	var names []string
	for _, r := range rows {
		var created struct {
			Spec struct{ ClusterIPs []netip.Addr }
		}
		err := t.Client.Create(ctx, t.Path("services"), kube.Object{
			"metadata": t.Metadata(r.server, nil),
			"spec": kube.Object{
				"selector": kube.Object{slotLabel: r.server}, "ipFamilyPolicy": "PreferDualStack", "publishNotReadyAddresses": true,
				"ports": []kube.Object{
					{"name": "server", "port": serverPort, "targetPort": "server"},
					{"name": "client", "port": clientPort, "targetPort": "client"},
				},
			},
		}, &created)
		if err != nil {
			return err
		}
		r.serviceIPs = created.Spec.ClusterIPs
		if err := t.start(ctx, r, r.server, "server", task{}); err != nil {
			return err
		}
		names = append(names, r.server)
	}
	running := func(p kube.Pod) bool { return p.Status.Phase == "Running" && len(p.Status.PodIPs) > 0 }
	pods, err := t.Await(ctx, t.Timeout, names, func(p kube.Pod) bool { return running(p) || p.Ended() }, "  %d of %d started")
	for _, r := range rows {
		if !running(pods[r.server]) {
			r.fault = "its pod did not start: " + pods[r.server].Message()
		}
		for _, ip := range pods[r.server].Status.PodIPs {
			r.podIPs = append(r.podIPs, ip.IP)
		}
	}
	return err
}

func (t *test) runClients(ctx context.Context) error {
	rows := t.faultless()
	t.Say("Running the checks from a client pod on each of %d nodes", len(rows))
	var names []string
	for i, r := range rows {
		r.checks = plan(rows, i, t.hairpin)
		if err := t.start(ctx, r, r.client, "client", task{r.checks, t.Patience}); err != nil {
			return err
		}
		names = append(names, r.client)
	}
	pods, err := t.Await(ctx, t.Timeout+t.Patience, names, kube.Pod.Ended, "  %d of %d finished")
	for _, r := range rows {
		message := pods[r.client].Message()
		if json.Unmarshal([]byte(message), &r.reasons) != nil || len(r.reasons) != len(r.checks) {
			r.fault = "its checks did not finish: " + message
		}
	}
	return err
}

// plan gives node i its checks: against itself and the next nodes round the
// ring, so that every node is both caller and callee at a bounded cost.
func plan(rows []*row, i int, withHairpin bool) []check {
	self := rows[i]
	var checks []check
	add := func(k kind, to *row, pod string, addrs []netip.Addr, port uint16) {
		for _, addr := range addrs {
			has := func(r *row) bool {
				return slices.ContainsFunc(r.podIPs, func(a netip.Addr) bool { return a.Is4() == addr.Is4() })
			}
			if has(self) && has(to) {
				checks = append(checks, check{k, to.node, pod, netip.AddrPortFrom(addr, port)})
			}
		}
	}
	for step := range min(len(rows), 1+maxPeers) {
		peer := rows[(i+step)%len(rows)]
		add(podToPod, peer, peer.server, peer.podIPs, agentPort)
		add(fullMTU, peer, peer.server, peer.podIPs, agentPort)
		if step < 2 {
			add(service, peer, peer.server, peer.serviceIPs, serverPort)
		}
	}
	if withHairpin {
		add(hairpin, self, self.client, self.serviceIPs, clientPort)
	}
	return checks
}

// start runs an agent that the `restricted` Pod Security Standard admits.
func (t *test) start(ctx context.Context, r *row, name, role string, job task) error {
	argument, err := json.Marshal(job)
	if err != nil {
		return err
	}
	// Should this command be killed, its pods still end.
	lifetime := 2*t.Timeout + t.Patience + time.Minute
	return t.Start(ctx, t.Metadata(name, map[string]string{slotLabel: r.server}), r.node, kube.Object{
		"automountServiceAccountToken": false, "enableServiceLinks": false, "dnsPolicy": "Default",
		"activeDeadlineSeconds": int(lifetime.Seconds()),
	}, kube.Object{
		"args":  []string{"smoke-test", "agent", string(argument)},
		"ports": []kube.Object{{"name": role, "containerPort": agentPort}},
		"securityContext": kube.Object{
			"runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
			"capabilities": kube.Object{"drop": []string{"ALL"}}, "seccompProfile": kube.Object{"type": "RuntimeDefault"},
		},
	})
}
