package migrate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/takeover"
)

const (
	// strategyAnnotation keeps the update strategy of flannel's DaemonSet.
	strategyAnnotation = "k3snet.io/update-strategy"
	// checksumAnnotation restarts our pods when their file changes.
	checksumAnnotation = "k3snet.io/config-checksum"
)

type daemonSet struct{ kube.DaemonSet }

func (d *daemonSet) path() string { return kube.DaemonSetPath(d.Namespace, d.Name) }

// fenced reports whether the pods run only on nodes with flannelLabel.
func (d *daemonSet) fenced() bool { return d.Spec.Template.Spec.NodeSelector[flannelLabel] != "" }

// flanneld returns the container that runs flanneld, or nil.
func (d *daemonSet) flanneld() *kube.Container {
	for _, c := range d.Spec.Template.Spec.Containers {
		byCommand := len(c.Command) > 0 && path.Base(c.Command[0]) == "flanneld"
		byName := len(c.Command) == 0 && c.Name == "kube-flannel"
		if byCommand || byName {
			return &c
		}
	}
	return nil
}

// find reads both DaemonSets and the Nodes.
func (m *migration) find(ctx context.Context) error {
	all, err := kube.List[*daemonSet](ctx, m.api, "/apis/apps/v1/daemonsets", nil)
	if err != nil {
		return fmt.Errorf("listing DaemonSets: %w", err)
	}
	var flannel, ours []*daemonSet
	for _, d := range all {
		switch {
		case d.Labels["app.kubernetes.io/name"] == "k3snet":
			ours = append(ours, d)
		case m.Flannel == d.String() && d.flanneld() == nil:
			return fmt.Errorf("--flannel-daemonset: no container of %s has flanneld as its command", d)
		case m.Flannel == d.String(), m.Flannel == "" && d.flanneld() != nil:
			flannel = append(flannel, d)
		case d.flanneld() != nil:
			m.others = append(m.others, d)
		}
	}
	switch {
	case len(flannel) == 0 && m.Flannel != "":
		return fmt.Errorf("--flannel-daemonset: there is no DaemonSet %q; give it as namespace/name", m.Flannel)
	case len(flannel) == 0:
		return errors.New("no DaemonSet runs flanneld. Where flannel is part of k3s or a service of the host, follow docs/migration.md")
	case len(flannel) > 1:
		return fmt.Errorf("several DaemonSets run flanneld: %v. Choose one with --flannel-daemonset", flannel)
	case len(ours) == 0:
		return errors.New("k3snet is not installed. Apply its manifest first: beside flannel it waits and changes nothing")
	case len(ours) > 1:
		return fmt.Errorf("several DaemonSets run k3snet: %v. Move such a cluster by hand, as docs/migration.md describes", ours)
	case m.Namespace != "" && m.Namespace != ours[0].Namespace:
		return fmt.Errorf("--namespace: k3snet is in %s, not in %s. To name flannel's, give --flannel-daemonset", ours[0].Namespace, m.Namespace)
	}
	m.flannel, m.ours = flannel[0], ours[0]
	m.nodes, err = m.listNodes(ctx)
	if err != nil {
		return fmt.Errorf("listing Nodes: %w", err)
	}
	return nil
}

func (m *migration) flannels() []*daemonSet { return append([]*daemonSet{m.flannel}, m.others...) }

// pods returns the sets' pods on a node, or on all if node is empty.
func (m *migration) pods(ctx context.Context, node string, sets ...*daemonSet) (pods []kube.Pod, err error) {
	for _, d := range sets {
		query := kube.Labelled(metav1.FormatLabelSelector(d.Spec.Selector))
		if node != "" {
			query.Set("fieldSelector", "spec.nodeName="+node)
		}
		selected, err := kube.List[kube.Pod](ctx, m.api, kube.Path(d.Namespace, "pods"), query)
		if err != nil {
			return nil, err
		}
		pods = append(pods, slices.DeleteFunc(selected, d.disowns)...)
	}
	return pods, nil
}

// disowns reports a pod that another controller made. flannel's DaemonSets for
// each architecture all had one selector.
func (d *daemonSet) disowns(p kube.Pod) bool {
	for _, owner := range p.OwnerReferences {
		if owner.Controller {
			return owner.Name != d.Name
		}
	}
	return false
}

func (m *migration) awaitReady(ctx context.Context, node string, sets ...*daemonSet) error {
	return m.await(ctx, func() error {
		pods, err := m.pods(ctx, node, sets...)
		switch {
		case err != nil, slices.ContainsFunc(pods, kube.Pod.Ready):
			return err
		case len(pods) == 0:
			return fmt.Errorf("DaemonSet %s has no pod on the node", sets[0])
		}
		return fmt.Errorf("pod %s is not ready; see its log", pods[0])
	})
}

// awaitStopped waits for the kubelet's word that flanneld has ended.
func (m *migration) awaitStopped(ctx context.Context, node string) error {
	return m.await(ctx, func() error {
		pods, err := m.pods(ctx, node, m.flannels()...)
		for _, p := range pods {
			if !p.Deleting() || !p.Ended() {
				return fmt.Errorf("pod %s has not stopped", p)
			}
		}
		return err
	})
}

// refresh waits until the node's daemon runs with the present configuration.
// It deletes an older pod itself, so as not to wait for the whole rollout.
func (m *migration) refresh(ctx context.Context, node string) error {
	return m.await(ctx, func() error {
		pods, err := m.pods(ctx, node, m.ours)
		if err != nil || len(pods) == 0 {
			return cmp.Or(err, fmt.Errorf("DaemonSet %s has no pod on the node", m.ours))
		}
		for _, p := range pods {
			if p.Annotations[checksumAnnotation] == m.ours.Spec.Template.Annotations[checksumAnnotation] {
				continue
			}
			if !p.Deleting() {
				err = m.api.Delete(ctx, kube.Path(p.Namespace, "pods", p.Name))
			}
			return cmp.Or(err, fmt.Errorf("pod %s has not been replaced", p))
		}
		return nil
	})
}

// fence ties flannel's pods to flannelLabel without restarting any.
func (m *migration) fence(ctx context.Context) error {
	if m.flannel.fenced() {
		return nil
	}
	m.say("Limiting DaemonSet %s to the nodes labelled %s.", m.flannel, flannelLabel)
	nodes, err := m.listNodes(ctx)
	if err != nil {
		return err
	}
	for _, n := range nodes {
		if requested(n) == takeover.Take {
			continue
		}
		if err := m.label(ctx, n.Name, flannelLabel, "true"); err != nil {
			return err
		}
	}
	// A manifest applied again may have undone the selector and not the rest.
	strategy, saved := m.flannel.Annotations[strategyAnnotation]
	if !saved {
		strategy = string(m.flannel.Spec.UpdateStrategy)
	}
	return m.patch(ctx, m.flannel.path(), fencePatch(strategy, object{"type": "OnDelete", "rollingUpdate": nil}, "true"), nil)
}

func fencePatch(saved, strategy, selector any) object {
	return object{
		"metadata": object{"annotations": object{strategyAnnotation: saved}},
		"spec": object{
			"updateStrategy": strategy,
			"template":       object{"spec": object{"nodeSelector": object{flannelLabel: selector}}},
		},
	}
}

// unfence gives flannel's DaemonSet its own form again. Its controller then
// replaces the pods that it made with the selector.
func (m *migration) unfence(ctx context.Context) error {
	strategy := m.flannel.Spec.UpdateStrategy
	if saved := []byte(m.flannel.Annotations[strategyAnnotation]); json.Valid(saved) {
		strategy = saved
	}
	m.say("Restoring DaemonSet %s.", m.flannel)
	if err := m.patch(ctx, m.flannel.path(), fencePatch(nil, strategy, nil), nil); err != nil {
		return err
	}
	// Each node gets the whole timeout: the wait starts again on progress.
	for updated, finished := -1, false; !finished; {
		err := m.await(ctx, func() error {
			var d daemonSet
			err := m.api.Get(ctx, m.flannel.path(), &d)
			s := d.Status
			if err != nil || s.ObservedGeneration < d.Generation {
				return cmp.Or(err, errors.New("its controller has not seen the change"))
			}
			finished = strings.Contains(string(strategy), "OnDelete") ||
				s.UpdatedNumberScheduled == s.DesiredNumberScheduled && s.NumberReady == s.DesiredNumberScheduled
			if finished || s.UpdatedNumberScheduled > updated {
				updated = s.UpdatedNumberScheduled
				return nil
			}
			return fmt.Errorf("%d of %d pods are replaced and %d are ready", s.UpdatedNumberScheduled, s.DesiredNumberScheduled, s.NumberReady)
		})
		if err != nil {
			return fmt.Errorf("restoring DaemonSet %s: %w", m.flannel, err)
		}
	}
	if slices.ContainsFunc(m.others, (*daemonSet).fenced) {
		return nil // their pods still need the label
	}
	nodes, err := m.listNodes(ctx)
	for _, n := range nodes {
		if _, ok := n.Labels[flannelLabel]; ok && err == nil {
			err = m.label(ctx, n.Name, flannelLabel, "")
		}
	}
	return err
}
