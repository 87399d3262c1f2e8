package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// parkKey, in the DaemonSet's nodeSelector, matches no node. It stops the
// daemons but keeps their template, so an interrupted run can be repeated.
const parkKey = "k3snet.io/uninstalling"

const (
	rbacGroup      = "rbac.authorization.k8s.io"
	admissionGroup = "admissionregistration.k8s.io"
)

// UninstallOptions steer Uninstall.
type UninstallOptions struct {
	Namespace     string
	DryRun, Force bool
	// Timeout bounds each wait for pods.
	Timeout time.Duration
}

// Uninstall stops the daemons, runs `uninstall` on every node, and deletes the
// manifest's objects.
func Uninstall(ctx context.Context, client *kube.Client, o UninstallOptions, out io.Writer) (err error) {
	rights := []kube.Right{{Verb: "list", Resource: "pods"}}
	if o.DryRun {
		rights = append(rights, kube.Right{Verb: "get", Resource: "pods/log", Namespace: o.Namespace})
	} else {
		rights = append(rights,
			kube.Right{Verb: "patch", Group: "apps", Resource: "daemonsets", Namespace: o.Namespace},
			kube.Right{Verb: "delete", Group: "apps", Resource: "daemonsets", Namespace: o.Namespace},
			kube.Right{Verb: "delete", Group: rbacGroup, Resource: "clusterroles"},
			kube.Right{Verb: "delete", Group: admissionGroup, Resource: "validatingadmissionpolicies"})
	}
	f := newFleet(client, o.Namespace, "uninstall", out)
	if err := f.checkRights(ctx, rights); err != nil {
		return err
	}
	record, err := f.find(ctx)
	if err != nil {
		return err
	}
	if !o.Force {
		if err := f.refuseUnderPods(ctx); err != nil && !o.DryRun {
			return err
		} else if err != nil {
			f.Say("A real run would stop here: %v", err)
		}
	}
	if record != nil {
		f.Say("The DaemonSet is gone. Creating it again, stopped, from Helm's record in the Secret %s", recordName)
		created, failed := f.restore(ctx, record)
		if o.DryRun {
			defer func() { err = errors.Join(err, f.deleteAll(context.WithoutCancel(ctx), created)) }()
		}
		if failed != nil {
			return failed
		}
	}
	nodes, err := f.Nodes(ctx, "")
	if err != nil {
		return err
	}
	if o.DryRun {
		return f.cleanNodes(ctx, nodes, o)
	}
	f.Say("Stopping the daemons")
	if err := f.park(ctx, o.Timeout); err != nil {
		return err
	}
	if err := f.cleanNodes(ctx, nodes, o); err != nil {
		return fmt.Errorf("%w\nThe daemons stay stopped. "+
			"Run this again to finish (delete the Node of a machine that is gone), or start them with:\n"+
			`  kubectl -n %s patch daemonset %s -p '{"spec":{"template":{"spec":{"nodeSelector":{%q:null}}}}}'`, err, f.Namespace, Name, parkKey)
	}
	if err := f.deleteAll(ctx, f.objects()); err != nil {
		return fmt.Errorf("the nodes are clean, but %w", err)
	}
	f.Say("k3snet is uninstalled. IP forwarding stays on.")
	if f.daemonSet.Labels["app.kubernetes.io/managed-by"] == "Helm" {
		f.Say("Helm still lists the release: remove it with `helm uninstall`.")
	}
	return nil
}

// find reads the DaemonSet. If that is gone, it returns Helm's record of it.
func (f *Fleet) find(ctx context.Context) (map[string]kube.Object, error) {
	missing := f.read(ctx)
	if !errors.Is(missing, errNoDaemonSet) {
		return nil, missing
	}
	record, err := f.readRecord(ctx)
	if err == nil && record["DaemonSet"] == nil {
		err = fmt.Errorf("%w. If it was deleted and the nodes are still to be cleaned, install it again as it was, and then run this", missing)
	}
	return record, err
}

// refuseUnderPods asks the API before any daemon is stopped. Each node checks
// again, in the kernel.
func (f *Fleet) refuseUnderPods(ctx context.Context) error {
	pods, err := kube.List[kube.Pod](ctx, f.Client, "/api/v1/pods", nil)
	if err != nil {
		return err
	}
	return refusal(slices.DeleteFunc(pods, func(p kube.Pod) bool { return p.Spec.HostNetwork || p.Ended() || len(p.Status.PodIPs) == 0 }))
}

// refusal says how to be rid of the pods, if there are any.
func refusal(pods []kube.Pod) error {
	if len(pods) == 0 {
		return nil
	}
	owners := map[string]bool{}
	for _, p := range pods {
		owner := undrainable(p)
		if owner == "" {
			return fmt.Errorf("%d pods use the pod network, %s among them: drain the nodes first, or cut the pods off with --force", len(pods), p)
		}
		owners[owner] = true
	}
	return fmt.Errorf("%d pods use the pod network, and a drain leaves them: remove %s, or cut the pods off with --force",
		len(pods), strings.Join(slices.Sorted(maps.Keys(owners)), ", "))
}

// undrainable names what keeps a pod on a drained node, if anything does.
func undrainable(p kube.Pod) string {
	for _, owner := range p.OwnerReferences {
		switch owner.Kind {
		case "DaemonSet":
			return "DaemonSet " + p.Namespace + "/" + owner.Name
		case "Node":
			return "static pod " + p.String()
		}
	}
	return ""
}

func (f *Fleet) park(ctx context.Context, timeout time.Duration) error {
	patch := kube.Object{"spec": kube.Object{"template": kube.Object{"spec": kube.Object{"nodeSelector": kube.Object{parkKey: "true"}}}}}
	path := kube.DaemonSetPath(f.Namespace, Name)
	if err := f.Client.Patch(ctx, path, kube.MergePatch, patch, nil); err != nil {
		return err
	}
	// After a run that fails, `helm upgrade` can then start the daemons again.
	if err := f.Client.Disown(ctx, path); err != nil {
		return err
	}
	err := kube.Await(ctx, timeout, pollInterval, func() error {
		pods, err := kube.List[kube.Pod](ctx, f.Client, f.Path("pods"), kube.Labelled(nameLabel+"="+Name))
		if len(pods) > 0 {
			return errPodsPending
		}
		return err
	})
	// A pod on a dead node never goes. That node is reported in the next step,
	// and `uninstall` itself refuses beside a daemon that still runs.
	if errors.Is(err, errPodsPending) {
		return nil
	}
	return err
}

func (f *Fleet) cleanNodes(ctx context.Context, nodes []kube.NodeObject, o UninstallOptions) (err error) {
	defer func() { err = errors.Join(err, f.Clean(ctx, "pods")) }()
	spec, container, err := f.uninstallPod(o)
	if err != nil {
		return err
	}
	var names []string
	for i, node := range nodes {
		names = append(names, f.NameFor("", i))
		if err := f.Start(ctx, f.Metadata(names[i], nil), node.Name, spec, container); err != nil {
			return err
		}
	}
	pods, err := f.Await(ctx, o.Timeout, names, kube.Pod.Ended, "%d of %d nodes have answered")
	if err != nil {
		return err
	}
	failed := 0
	for i, node := range nodes {
		switch pod := pods[names[i]]; {
		case pod.Status.Phase != "Succeeded":
			failed++
			f.Say("%s: FAILED: %s", node.Name, indented(pod.Message()))
		case o.DryRun:
			log, err := f.log(ctx, names[i])
			if err != nil {
				return fmt.Errorf("read the answer of %s: %w", node.Name, err)
			}
			f.Say("%s:\n  %s", node.Name, indented(log))
		default:
			f.Say("%s: clean", node.Name)
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d nodes failed", failed, len(nodes))
	}
	return nil
}

// indented keeps a pod's further lines from passing for the command's own.
func indented(text string) string { return strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n  ") }

// uninstallPod is the daemon's own pod, with its settings and credentials, and
// with the mounts changed so that it can delete what the daemon only uses.
func (f *Fleet) uninstallPod(o UninstallOptions) (spec, container kube.Object, err error) {
	var manifest struct {
		Spec struct{ Template struct{ Spec kube.Object } }
	}
	if err := json.Unmarshal(f.manifest, &manifest); err != nil {
		return nil, nil, err
	}
	// The same lists have been read with types, so these assertions hold.
	spec = manifest.Spec.Template.Spec
	container = spec["containers"].([]any)[f.daemon].(kube.Object)
	daemon, volumes := f.template().Containers[f.daemon], f.template().Volumes
	for _, key := range []string{"initContainers", "nodeSelector", "affinity"} {
		delete(spec, key)
	}
	for _, key := range []string{"livenessProbe", "readinessProbe", "startupProbe", "ports"} {
		delete(container, key)
	}
	args := []string{"uninstall"}
	if o.DryRun {
		args = append(args, "--dry-run")
	}
	if o.Force {
		args = append(args, "--force")
	}
	container["args"] = append(args, daemon.Args...)

	// A mount point cannot be removed, so the parents are mounted instead.
	used := map[string]any{
		"host-run":     kube.Object{"name": "host-run", "hostPath": kube.Object{"path": "/run"}},
		"host-var-lib": kube.Object{"name": "host-var-lib", "hostPath": kube.Object{"path": "/var/lib"}},
	}
	mounts := []kube.Object{{"name": "host-run", "mountPath": "/run"}, {"name": "host-var-lib", "mountPath": "/var/lib"}}
	for i, m := range daemon.VolumeMounts {
		v := slices.IndexFunc(volumes, func(v kube.Volume) bool { return v.Name == m.Name })
		if v < 0 {
			continue
		}
		mount := container["volumeMounts"].([]any)[i].(kube.Object)
		if volumes[v].HostPath.Path == m.MountPath {
			if strings.HasPrefix(m.MountPath, "/run/") || strings.HasPrefix(m.MountPath, "/var/lib/") {
				continue
			}
			delete(mount, "readOnly")
		}
		mounts, used[m.Name] = append(mounts, mount), spec["volumes"].([]any)[v]
	}
	spec["volumes"], container["volumeMounts"] = slices.Collect(maps.Values(used)), mounts

	// The installer had DAC_OVERRIDE, so removing its files may need that too.
	security, _ := container["securityContext"].(kube.Object)
	capabilities, _ := security["capabilities"].(kube.Object)
	if added, _ := capabilities["add"].([]any); capabilities != nil && !slices.Contains(added, "DAC_OVERRIDE") {
		capabilities["add"] = append(added, "DAC_OVERRIDE")
	}
	return spec, container, nil
}

func (f *Fleet) log(ctx context.Context, pod string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, f.Client.Timeout())
	defer cancel()
	body, err := f.Client.Stream(ctx, f.Path("pods", pod, "log"), "*/*")
	if err != nil {
		return "", err
	}
	defer func() { _ = body.Close() }()
	log, err := io.ReadAll(body)
	return string(log), err
}
