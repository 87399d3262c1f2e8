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

const policies = "networkpolicies"

// row is one node's part in the test.
type row struct {
	node           string
	server, client string
	podIPs         []netip.Addr
	serviceIPs     []netip.Addr
	nodeIPs        []netip.Addr
	nodePort       uint16
	checks         []check
	reasons        []string
	// fault says why the node's checks did not run.
	fault string
}

type test struct {
	*fleet.Fleet
	Options
	rows      []*row
	hostPorts config.HostPorts
	// skipped says why a kind of check is left out.
	skipped map[kind]string
}

// Run tests the cluster, hands the outcome to show, and cleans up.
func Run(ctx context.Context, client *kube.Client, o Options, progress io.Writer, show func(Report) error) (err error) {
	f, err := fleet.Open(ctx, client, o.Namespace, "smoke", progress,
		kube.Right{Verb: "get", Resource: "configmaps", Namespace: o.Namespace, Name: fleet.Name},
		kube.Right{Verb: "create", Resource: "services", Namespace: o.Namespace},
		kube.Right{Verb: "list", Resource: "services", Namespace: o.Namespace},
		kube.Right{Verb: "delete", Resource: "services", Namespace: o.Namespace})
	if err != nil {
		return err
	}
	t := &test{Fleet: f, Options: o, skipped: map[kind]string{}}
	cfg, err := t.config(ctx)
	if err != nil {
		return err
	}
	if cfg.Mode != config.ModeK3snet && !o.Force {
		report := summarise(nil, nil)
		report.Skipped = fmt.Sprintf("in mode %s the pods' network is not k3snet's alone. Give --force to test it anyway.", cfg.Mode)
		return show(report)
	}
	t.hostPorts = cfg.HostPorts
	t.skipBySettings(cfg)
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
		r := &row{node: node.Name, server: f.NameFor("server", i), client: f.NameFor("client", i), nodeIPs: internalIPs(node)}
		if !node.Ready() {
			r.fault = "the Node is not Ready"
		}
		t.rows = append(t.rows, r)
	}
	if err := t.mayGuard(ctx); err != nil {
		return err
	}
	created := []string{"services", "pods"}
	if t.skipped[policy] == "" {
		created = append(created, policies)
	}
	defer func() {
		t.Say("Cleaning up")
		err = errors.Join(err, f.Clean(ctx, created...))
	}()
	if err := t.guard(ctx); err != nil {
		return err
	}
	if err := t.startServers(ctx); err != nil {
		return err
	}
	if err := t.runClients(ctx); err != nil {
		return err
	}
	report := summarise(t.rows, t.skipped)
	return errors.Join(show(report), report.err())
}

// internalIPs returns a node's first address of each family.
func internalIPs(node kube.NodeObject) (addrs []netip.Addr) {
	for _, a := range node.Status.Addresses {
		addr, err := netip.ParseAddr(a.Address)
		if err == nil && a.Type == "InternalIP" && len(sharing(addrs, []netip.Addr{addr})) == 0 {
			addrs = append(addrs, addr)
		}
	}
	return addrs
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
		err := t.expose(ctx, r)
		if t.skipIfForbidden(nodePort, err) {
			err = t.expose(ctx, r)
		}
		if err != nil {
			return err
		}
		err = t.start(ctx, r, r.server, "server", task{})
		if t.skipIfForbidden(hostPort, err) {
			err = t.start(ctx, r, r.server, "server", task{})
		}
		if err != nil {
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

// expose creates the node's Service.
func (t *test) expose(ctx context.Context, r *row) error {
	spec := kube.Object{
		"selector": kube.Object{slotLabel: r.server}, "ipFamilyPolicy": "PreferDualStack", "publishNotReadyAddresses": true,
		"ports": []kube.Object{
			{"name": "server", "port": serverPort, "targetPort": "server"},
			{"name": "client", "port": clientPort, "targetPort": "client"},
		},
	}
	if t.skipped[nodePort] == "" {
		spec["type"] = "NodePort"
	}
	var created struct {
		Spec struct {
			ClusterIPs []netip.Addr
			Ports      [1]struct{ NodePort uint16 }
		}
	}
	err := t.Client.Create(ctx, t.Path("services"), kube.Object{"metadata": t.Metadata(r.server, nil), "spec": spec}, &created)
	r.serviceIPs, r.nodePort = created.Spec.ClusterIPs, created.Spec.Ports[0].NodePort
	return err
}

func (t *test) runClients(ctx context.Context) error {
	rows := t.faultless()
	t.Say("Running the checks from a client pod on each of %d nodes", len(rows))
	var names []string
	for i, r := range rows {
		job := t.plan(rows, i)
		r.checks = slices.Concat(job.Checks, job.Later)
		if err := t.start(ctx, r, r.client, "client", job); err != nil {
			return err
		}
		names = append(names, r.client)
	}
	pods, err := t.Await(ctx, t.Timeout+t.Patience, names, kube.Pod.Ended, "  %d of %d finished")
	for _, r := range rows {
		t.record(r, pods[r.client].Message())
	}
	return err
}

// record reads a client's last message.
func (t *test) record(r *row, message string) {
	first := slices.DeleteFunc(slices.Clone(r.checks), func(c check) bool { return !slices.Contains(firstKinds, c.Kind) })
	switch err := json.Unmarshal([]byte(message), &r.reasons); {
	case err == nil && len(r.reasons) == len(r.checks):
	case err == nil && len(r.reasons) == len(first):
		r.checks = first
		for _, k := range laterKinds {
			t.skip(k, "the DaemonSet's image is of a release that lacks it")
		}
	default:
		r.reasons, r.fault = nil, "its checks did not finish: "+message
	}
}

// start runs an agent that the `restricted` Pod Security Standard admits, but for the host port.
func (t *test) start(ctx context.Context, r *row, name, role string, job task) error {
	argument, err := json.Marshal(job)
	if err != nil {
		return err
	}
	// Should this command be killed, its pods still end.
	lifetime := 2*t.Timeout + t.Patience + time.Minute
	labels, port := map[string]string{slotLabel: r.server}, kube.Object{"name": role, "containerPort": agentPort}
	if name == r.server {
		labels[guardedLabel] = t.Run
		if t.skipped[hostPort] == "" {
			port["hostPort"] = t.HostPort
		}
	}
	return t.Start(ctx, t.Metadata(name, labels), r.node, kube.Object{
		"automountServiceAccountToken": false, "enableServiceLinks": false,
		"activeDeadlineSeconds": int(lifetime.Seconds()),
	}, kube.Object{
		"args":  []string{"smoke-test", "agent", string(argument)},
		"ports": []kube.Object{port},
		"securityContext": kube.Object{
			"runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
			"capabilities": kube.Object{"drop": []string{"ALL"}}, "seccompProfile": kube.Object{"type": "RuntimeDefault"},
		},
	})
}
