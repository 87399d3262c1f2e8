package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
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
func Uninstall(ctx context.Context, client *kube.Client, o UninstallOptions, out io.Writer) error {
	rights := []Right{{Resource: "pods", Verbs: []string{"list"}, ClusterWide: true}}
	if o.DryRun {
		rights = append(rights, Right{Resource: "pods/log", Verbs: []string{"get"}})
	} else {
		rights = append(rights,
			Right{Group: "apps", Resource: "daemonsets", Verbs: []string{"patch", "delete"}},
			Right{Group: rbacGroup, Resource: "clusterroles", Verbs: []string{"delete"}, ClusterWide: true},
			Right{Group: admissionGroup, Resource: "validatingadmissionpolicies", Verbs: []string{"delete"}, ClusterWide: true})
	}
	f, err := Open(ctx, client, o.Namespace, "uninstall", rights)
	if err != nil {
		return err
	}
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format+"\n", args...) }
	if !o.Force {
		if err := f.refuseUnderPods(ctx); err != nil && !o.DryRun {
			return err
		} else if err != nil {
			say("A real run would stop here: %v", err)
		}
	}
	nodes, err := f.Nodes(ctx, "")
	if err != nil {
		return err
	}
	if o.DryRun {
		return f.cleanNodes(ctx, nodes, o, say)
	}
	say("Stopping the daemons")
	if err := f.park(ctx, o.Timeout); err != nil {
		return err
	}
	if err := f.cleanNodes(ctx, nodes, o, say); err != nil {
		return fmt.Errorf("%w\nThe daemons stay stopped. Run this again to finish (delete the Node of a machine that is gone), or start them with:\n"+
			`  kubectl -n %s patch daemonset %s -p '{"spec":{"template":{"spec":{"nodeSelector":{%q:null}}}}}'`, err, f.Namespace, Name, parkKey)
	}
	if err := f.deleteObjects(ctx); err != nil {
		return err
	}
	say("k3snet is uninstalled. IP forwarding stays on.")
	if f.daemonSet.Metadata.Labels["app.kubernetes.io/managed-by"] == "Helm" {
		say("Helm still lists the release: remove it with `helm uninstall`.")
	}
	return nil
}

// refuseUnderPods asks the API before any daemon is stopped. Each node checks
// again, in the kernel.
func (f *Fleet) refuseUnderPods(ctx context.Context) error {
	pods, err := list[Pod](ctx, f.Client, "/api/v1/pods", "")
	if err != nil {
		return err
	}
	pods = slices.DeleteFunc(pods, func(p Pod) bool { return p.Spec.HostNetwork || p.Ended() || len(p.Status.PodIPs) == 0 })
	if len(pods) > 0 {
		return fmt.Errorf("%d pods use the pod network, %s/%s among them: drain the nodes first, or cut the pods off with --force",
			len(pods), pods[0].Metadata.Namespace, pods[0].Metadata.Name)
	}
	return nil
}

func (f *Fleet) park(ctx context.Context, timeout time.Duration) error {
	patch := Object{"spec": Object{"template": Object{"spec": Object{"nodeSelector": Object{parkKey: "true"}}}}}
	if err := f.Client.Patch(ctx, f.daemonSetPath(), kube.MergePatch, patch, nil); err != nil {
		return err
	}
	err := poll(ctx, timeout, func() (bool, error) {
		pods, err := list[Pod](ctx, f.Client, f.Path("pods"), nameLabel+"="+Name)
		return len(pods) == 0, err
	})
	// A pod on a dead node never goes. That node is reported in the next step,
	// and `uninstall` itself refuses beside a daemon that still runs.
	if errors.Is(err, errTimeout) {
		return nil
	}
	return err
}

func (f *Fleet) cleanNodes(ctx context.Context, nodes []Target, o UninstallOptions, say func(string, ...any)) (err error) {
	defer func() { err = errors.Join(err, f.Clean(ctx, "pods")) }()
	var names []string
	for i, node := range nodes {
		names = append(names, f.NameFor("", i))
		spec, container, err := f.uninstallPod(o)
		if err != nil {
			return err
		}
		if err := f.Start(ctx, f.Metadata(names[i], nil), node.Name, spec, container); err != nil {
			return err
		}
	}
	pods, err := f.Await(ctx, o.Timeout, names, Pod.Ended, func(n int) { say("%d of %d nodes have answered", n, len(nodes)) })
	if err != nil {
		return err
	}
	failed := 0
	for i, node := range nodes {
		switch pod := pods[names[i]]; {
		case pod.Status.Phase != "Succeeded":
			failed++
			say("%s: FAILED: %s", node.Name, pod.Message())
		case o.DryRun:
			log, err := f.log(ctx, names[i])
			if err != nil {
				return fmt.Errorf("read the answer of %s: %w", node.Name, err)
			}
			say("%s:\n  %s", node.Name, strings.ReplaceAll(strings.TrimSpace(log), "\n", "\n  "))
		default:
			say("%s: clean", node.Name)
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d nodes failed", failed, len(nodes))
	}
	return nil
}

// uninstallPod is the daemon's own pod, with its settings and credentials, and
// with the mounts changed so that it can delete what the daemon only uses.
func (f *Fleet) uninstallPod(o UninstallOptions) (spec, container Object, err error) {
	var containers struct{ Containers []Object }
	raw := f.daemonSet.Spec.Template.Spec
	if err := errors.Join(json.Unmarshal(raw, &spec), json.Unmarshal(raw, &containers)); err != nil {
		return nil, nil, err
	}
	container = containers.Containers[slices.IndexFunc(containers.Containers, func(c Object) bool { return c["name"] == Name })]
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
	container["args"] = append(args, f.daemon().Args...)

	// A mount point cannot be removed, so the parents are mounted instead.
	volumes := []Object{
		{"name": "host-run", "hostPath": Object{"path": "/run"}},
		{"name": "host-var-lib", "hostPath": Object{"path": "/var/lib"}},
	}
	mounts := []Object{{"name": "host-run", "mountPath": "/run"}, {"name": "host-var-lib", "mountPath": "/var/lib"}}
	for _, mount := range f.daemon().VolumeMounts {
		i := slices.IndexFunc(f.template.Volumes, func(v Object) bool { return v["name"] == mount["name"] })
		if i < 0 {
			continue
		}
		volume := f.template.Volumes[i]
		if host, ok := volume["hostPath"].(Object); ok && host["path"] == mount["mountPath"] {
			if path, _ := host["path"].(string); strings.HasPrefix(path, "/run/") || strings.HasPrefix(path, "/var/lib/") {
				continue
			}
			delete(mount, "readOnly")
		}
		mounts = append(mounts, mount)
		if !slices.ContainsFunc(volumes, func(v Object) bool { return v["name"] == volume["name"] }) {
			volumes = append(volumes, volume)
		}
	}
	spec["volumes"], container["volumeMounts"] = volumes, mounts
	if security, ok := container["securityContext"].(Object); ok {
		if capabilities, ok := security["capabilities"].(Object); ok {
			// The installer had this one.
			if added, _ := capabilities["add"].([]any); !slices.Contains(added, "DAC_OVERRIDE") {
				capabilities["add"] = append(added, "DAC_OVERRIDE")
			}
		}
	}
	return spec, container, nil
}

func (f *Fleet) log(ctx context.Context, pod string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	body, err := f.Client.Stream(ctx, f.Path("pods")+"/"+pod+"/log", "*/*")
	if err != nil {
		return "", err
	}
	defer func() { _ = body.Close() }()
	log, err := io.ReadAll(body)
	return string(log), err
}

func (f *Fleet) deleteObjects(ctx context.Context) error {
	rbac, admission := "/apis/"+rbacGroup+"/v1/", "/apis/"+admissionGroup+"/v1/"
	// The rights go before the policy that narrows them.
	for _, collection := range []string{
		"/apis/apps/v1/namespaces/" + url.PathEscape(f.Namespace) + "/daemonsets",
		f.Path("configmaps"), f.Path("serviceaccounts"),
		rbac + "clusterrolebindings", rbac + "clusterroles",
		rbac + "namespaces/default/rolebindings", rbac + "namespaces/default/roles",
		admission + "validatingadmissionpolicybindings", admission + "validatingadmissionpolicies",
	} {
		if err := ignoreNotFound(f.Client.Delete(ctx, collection+"/"+Name)); err != nil {
			return fmt.Errorf("the nodes are clean, but the manifest's objects are not all gone (use kubectl delete -f): %w", err)
		}
	}
	return nil
}
