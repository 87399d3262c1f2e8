package migrate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/takeover"
	"k3snet.io/k3snet/pkg/config"
)

// pending returns the nodes to move, or what stands in the way. One that an
// earlier run left part-way comes first.
func (m *migration) pending(ctx context.Context) ([]kube.NodeObject, error) {
	hasFlannel, flannelErr := m.onNodes(ctx, m.flannel)
	hasOther, otherErr := m.onNodes(ctx, m.others...)
	hasOurs, oursErr := m.onNodes(ctx, m.ours)
	if err := errors.Join(flannelErr, otherErr, oursErr); err != nil {
		return nil, err
	}

	var errs []error
	for _, name := range m.Nodes {
		if !slices.ContainsFunc(m.nodes, func(n kube.NodeObject) bool { return n.Name == name }) {
			errs = append(errs, fmt.Errorf("--node: there is no Node %q", name))
		}
	}
	var partWay, rest []kube.NodeObject
	for _, n := range m.nodes {
		request := requested(n)
		_, served := n.Annotations[cluster.NodeAnnotation]
		_, allowed := n.Labels[flannelLabel]
		stopped := m.flannel.fenced() && !allowed
		taken := request == takeover.Take && takeover.Answered(n.Annotations).Stage == takeover.Done && !hasFlannel[n.Name]
		flannels := !stopped && !served && request == takeover.None
		switch {
		case len(m.Nodes) > 0 && !slices.Contains(m.Nodes, n.Name), m.Rollback && flannels, !m.Rollback && taken:
			continue
		case hasOther[n.Name] && request == takeover.None:
			m.say("Note: node %s is served by another flannel DaemonSet and is left as it is.", n.Name)
			continue
		case n.Labels["kubernetes.io/os"] == "windows":
			if !m.Rollback {
				m.say("Note: node %s runs Windows and is left as it is.", n.Name)
			}
			continue
		}
		// A node that is part-way may be unready for that very reason.
		begun := !taken && (stopped || request == takeover.Take || request == takeover.Rollback)
		unready := checkReady(n)
		leavesNodesOut := m.ours.Status.ObservedGeneration > 0 && m.ours.Status.DesiredNumberScheduled < len(m.nodes)
		switch {
		case unready != nil && !begun && !m.Rollback:
			errs = append(errs, fmt.Errorf("node %s: %w; repair or delete it, or name the others with --node", n.Name, unready))
		case flannels && !hasFlannel[n.Name]:
			errs = append(errs, fmt.Errorf("node %s has no pod of DaemonSet %s, so migrate cannot stop its flannel; "+
				"move it by hand, or name the others with --node", n.Name, m.flannel))
		case !hasOurs[n.Name] && !begun && leavesNodesOut:
			errs = append(errs, fmt.Errorf("node %s has no pod of DaemonSet %s; check its node selector and tolerations", n.Name, m.ours))
		}
		if begun {
			partWay = append(partWay, n)
		} else {
			rest = append(rest, n)
		}
	}
	return append(partWay, rest...), errors.Join(errs...)
}

// onNodes returns the nodes that have a pod of the sets.
func (m *migration) onNodes(ctx context.Context, sets ...*daemonSet) (map[string]bool, error) {
	pods, err := m.pods(ctx, "", sets...)
	nodes := map[string]bool{}
	for _, p := range pods {
		nodes[p.Spec.NodeName] = true
	}
	return nodes, err
}

// checkRights finds a missing right now rather than half-way through a node.
func (m *migration) checkRights(ctx context.Context) error {
	missing, err := m.api.Lacks(ctx,
		kube.Right{Verb: "get", Resource: "nodes"},
		kube.Right{Verb: "patch", Resource: "nodes"},
		kube.Right{Verb: "get", Group: "apps", Resource: "daemonsets", Namespace: m.flannel.Namespace},
		kube.Right{Verb: "patch", Group: "apps", Resource: "daemonsets", Namespace: m.flannel.Namespace},
		kube.Right{Verb: "patch", Group: "apps", Resource: "daemonsets", Namespace: m.ours.Namespace},
		kube.Right{Verb: "patch", Resource: "configmaps", Namespace: m.ours.Namespace},
		kube.Right{Verb: "delete", Resource: "pods", Namespace: m.ours.Namespace})
	if err != nil {
		return fmt.Errorf("checking your rights: %w", err)
	}
	for _, r := range missing {
		err = errors.Join(err, fmt.Errorf("your credentials may not %s %s", r.Verb, path.Join(r.Namespace, r.Resource)))
	}
	return err
}

// checkSettings refuses what migrate cannot carry over by changing our file.
func (m *migration) checkSettings(s *settings, todo []kube.NodeObject) error {
	var errs []error
	refuse := func(format string, args ...any) { errs = append(errs, fmt.Errorf(format, args...)) }
	args := m.ours.Spec.Template.Spec.Containers[0].Args
	if s.current.Node.Takeover || slices.Contains(args, "--takeover") || slices.Contains(args, "--takeover=true") {
		refuse("DaemonSet %s has takeover turned on for every node, also where flannel runs; turn it off", m.ours)
	}
	if s.current.Mode == config.ModeDisabled {
		refuse("k3snet's mode is disabled; set mode: k3snet in ConfigMap %s", s.file.configMap)
	}
	if len(todo) == 0 {
		return errors.Join(errs...)
	}
	if s.flannel.AnnotationPrefix != s.current.AnnotationPrefix {
		refuse("flannel's annotation prefix is %s; set annotationPrefix to that in k3snet's chart, whose admission policy names it too",
			s.flannel.AnnotationPrefix)
	}
	if s.flannel.Backend == config.BackendWireGuard && (s.flannel.WireGuard.PSK != "") != (s.current.WireGuard.PSKFile != "") {
		refuse("only one of flannel and k3snet has a WireGuard preshared key; " +
			"put flannel's PSK in a Secret and set wireguard.pskFile, or unset both")
	}
	if differing := wireDifferences(s.current, s.flannel); len(differing) > 0 && (m.Rollback || s.inUse) {
		refuse("k3snet serves nodes with settings that flannel's nodes cannot talk to; set in ConfigMap %s: %s",
			s.file.configMap, strings.Join(differing, ", "))
	}
	if m.Rollback {
		return errors.Join(errs...)
	}
	if len(m.flannel.Spec.Template.Spec.Containers) > 1 && !m.Force {
		refuse("the other containers of DaemonSet %s would stop with flannel, and with them any NetworkPolicy that they enforce; "+
			"run them apart, or give --force", m.flannel)
	}
	if !s.conflist && !m.Force {
		refuse("flannel's ConfigMap has no cni-conf.json, so its pods may not be on the usual bridge; check that, then give --force")
	}
	isConfDir := func(v kube.Volume) bool { return strings.TrimSuffix(v.HostPath.Path, "/") == s.current.CNI.ConfDir }
	if s.conflist && !slices.ContainsFunc(m.flannel.Spec.Template.Spec.Volumes, isConfDir) {
		refuse("flannel does not put its conflist in %s; "+
			"set cni.confDir and cni.binDir in k3snet's chart to the directories that flannel's DaemonSet mounts", s.current.CNI.ConfDir)
	}
	return errors.Join(append(errs, s.problems...)...)
}

// describe prints what a run will do.
func (m *migration) describe(s *settings, todo []kube.NodeObject) {
	m.say("flannel: DaemonSet %s, backend %s, network %v", m.flannel, s.flannel.Backend, s.flannel.ClusterCIDRs)
	m.say("k3snet:  DaemonSet %s", m.ours)
	if len(todo) == 0 {
		return
	}
	target := "flannel"
	if !m.Rollback {
		target = "k3snet"
		for _, note := range s.notes {
			m.say("Note: %s", note)
		}
		changes := s.changes
		// The file says this by leaving the key out, but a manifest has it on.
		if s.current.NetworkPolicy && !s.merged.NetworkPolicy {
			changes = append(slices.Clone(changes), "networkPolicy: false")
		}
		if len(changes) > 0 {
			m.say("ConfigMap %s gets these settings. `helm upgrade` keeps those that your values do not name. "+
				"Put them in any manifest that you apply, or it will undo them:\n\n    %s\n",
				s.file.configMap, strings.Join(changes, "\n    "))
		}
	}
	var names []string
	for _, n := range todo {
		names = append(names, n.Name)
		pins := addressPins(n, s.merged)
		for _, key := range slices.Sorted(maps.Keys(pins)) {
			m.say("Note: node %s gets annotation %s=%s, to keep the address that flannel chose.", n.Name, key, pins[key])
		}
	}
	m.say("To %s, %s: %s", target, count(len(todo)), strings.Join(names, " "))
}
