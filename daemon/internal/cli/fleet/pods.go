package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"time"
)

// Pod is what the commands need to know of a pod.
type Pod struct {
	Metadata struct{ Name, Namespace string }
	Spec     struct {
		NodeName    string
		HostNetwork bool
	}
	Status struct {
		Phase, Message    string
		PodIPs            []struct{ IP netip.Addr }
		ContainerStatuses []struct {
			State struct {
				Waiting, Terminated *struct{ Reason, Message string }
			}
		}
	}
}

// Ended reports whether the pod has run its course.
func (p Pod) Ended() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// Message returns the pod's last words, or why it has not started.
func (p Pod) Message() string {
	for _, c := range p.Status.ContainerStatuses {
		if s := c.State.Terminated; s != nil && s.Message != "" {
			return strings.TrimSpace(s.Message)
		}
		if s := c.State.Waiting; s != nil {
			return strings.TrimSpace(s.Reason + " " + s.Message)
		}
	}
	return strings.TrimSpace(p.Status.Phase + " " + p.Status.Message)
}

// Metadata returns the metadata of an object of this run.
func (f *Fleet) Metadata(name string, labels map[string]string) Object {
	all := map[string]string{nameLabel: Name + "-" + f.purpose, runLabel: f.Run}
	maps.Copy(all, labels)
	return Object{"name": name, "labels": all}
}

// NameFor returns a name that is unique to this run.
func (f *Fleet) NameFor(what string, index int) string {
	return fmt.Sprintf("%s-%s-%s-%s%d", Name, f.purpose, f.Run, what, index)
}

// Start runs one container from the daemon's image on a node, once. It fills
// in spec and container.
func (f *Fleet) Start(ctx context.Context, metadata Object, node string, spec, container Object) error {
	maps.Copy(container, Object{
		"name": Name, "image": f.daemon().Image, "imagePullPolicy": f.daemon().ImagePullPolicy,
		"terminationMessagePolicy": "FallbackToLogsOnError",
	})
	maps.Copy(spec, Object{
		"nodeName": node, "containers": []Object{container}, "restartPolicy": "Never",
		"imagePullSecrets": f.template.ImagePullSecrets, "tolerations": []Object{{"operator": "Exists"}},
		"terminationGracePeriodSeconds": 1,
	})
	return f.Client.Create(ctx, f.Path("pods"), Object{"metadata": metadata, "spec": spec}, nil)
}

// Await waits until done holds for each of the named pods, or for the timeout,
// and returns the pods as last seen. progress hears of each one that is done.
func (f *Fleet) Await(ctx context.Context, timeout time.Duration, names []string, done func(Pod) bool, progress func(int)) (map[string]Pod, error) {
	pods, reported := map[string]Pod{}, 0
	err := poll(ctx, timeout, func() (bool, error) {
		items, err := list[Pod](ctx, f.Client, f.Path("pods"), runLabel+"="+f.Run)
		for _, pod := range items {
			pods[pod.Metadata.Name] = pod
		}
		count := 0
		for _, name := range names {
			if done(pods[name]) {
				count++
			}
		}
		if count > reported {
			reported = count
			progress(count)
		}
		return count == len(names), err
	})
	if errors.Is(err, errTimeout) {
		err = nil
	}
	return pods, err
}

// Clean deletes this run's objects of the given core resources and waits for
// them to go. It works on after ctx is cancelled, which is when it matters.
func (f *Fleet) Clean(ctx context.Context, resources ...string) error {
	ctx = context.WithoutCancel(ctx)
	asked := map[string]bool{}
	err := poll(ctx, time.Minute, func() (bool, error) {
		left := 0
		for _, resource := range resources {
			items, err := list[struct{ Metadata struct{ Name string } }](ctx, f.Client, f.Path(resource), runLabel+"="+f.Run)
			if err != nil {
				return false, err
			}
			left += len(items)
			for _, item := range items {
				path := f.Path(resource) + "/" + item.Metadata.Name
				if !asked[path] {
					if err := ignoreNotFound(f.Client.Delete(ctx, path)); err != nil {
						return false, err
					}
					asked[path] = true
				}
			}
		}
		return left == 0, nil
	})
	if err != nil {
		return fmt.Errorf("clean up: %w; finish with: kubectl -n %s delete %s -l %s=%s",
			err, f.Namespace, strings.Join(resources, ","), runLabel, f.Run)
	}
	return nil
}

var errTimeout = errors.New("timed out")

// poll rides out errors until the timeout: the API server may be reached
// through the very network that is being changed.
func poll(ctx context.Context, timeout time.Duration, done func() (bool, error)) error {
	deadline := time.Now().Add(timeout)
	for {
		ok, err := done()
		switch {
		case err == nil && ok:
			return nil
		case time.Now().After(deadline) && err != nil:
			return err
		case time.Now().After(deadline):
			return errTimeout
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(500 * time.Millisecond):
		}
	}
}
