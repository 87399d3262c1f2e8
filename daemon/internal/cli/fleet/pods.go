package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
)

const pollInterval = 500 * time.Millisecond

// Labels returns those of an object of this run.
func (f *Fleet) Labels(further map[string]string) map[string]string {
	all := map[string]string{nameLabel: Name + "-" + f.purpose, runLabel: f.Run}
	maps.Copy(all, further)
	return all
}

// Metadata returns the metadata of an object of this run.
func (f *Fleet) Metadata(name string, labels map[string]string) kube.Object {
	return kube.Object{"name": name, "labels": f.Labels(labels)}
}

// NameFor returns a name that is unique to this run.
func (f *Fleet) NameFor(what string, index int) string {
	return fmt.Sprintf("%s-%s-%s-%s%d", Name, f.purpose, f.Run, what, index)
}

// Start runs one container from the daemon's image on a node, once. It fills
// in spec and container.
func (f *Fleet) Start(ctx context.Context, metadata kube.Object, node string, spec, container kube.Object) error {
	daemon := f.template().Containers[f.daemon]
	maps.Copy(container, kube.Object{
		"name": Name, "image": daemon.Image, "imagePullPolicy": daemon.ImagePullPolicy,
		"terminationMessagePolicy": "FallbackToLogsOnError",
	})
	maps.Copy(spec, kube.Object{
		"nodeName": node, "containers": []kube.Object{container}, "restartPolicy": "Never",
		"imagePullSecrets": f.template().ImagePullSecrets, "tolerations": []kube.Object{{"operator": "Exists"}},
		"terminationGracePeriodSeconds": 1,
	})
	return f.Client.Create(ctx, f.Path("pods"), kube.Object{"metadata": metadata, "spec": spec}, nil)
}

// Await waits until done holds for each of the named pods, or for the timeout,
// and returns the pods as last seen. progress is the format of a line that says
// how many are done, and of how many.
func (f *Fleet) Await(
	ctx context.Context, timeout time.Duration, names []string, done func(kube.Pod) bool, progress string,
) (map[string]kube.Pod, error) {
	pods, reported := map[string]kube.Pod{}, 0
	err := kube.Await(ctx, timeout, pollInterval, func() error {
		items, err := kube.List[kube.Pod](ctx, f.Client, f.Path("pods"), kube.Labelled(runLabel+"="+f.Run))
		if err != nil {
			return err
		}
		for _, pod := range items {
			pods[pod.Name] = pod
		}
		count := 0
		for _, name := range names {
			if done(pods[name]) {
				count++
			}
		}
		if count > reported {
			reported = count
			f.Say(progress, count, len(names))
		}
		if count < len(names) {
			return errPodsPending
		}
		return nil
	})
	if errors.Is(err, errPodsPending) {
		err = nil
	}
	return pods, err
}

var errPodsPending = errors.New("some pods are not done")

// Clean deletes this run's objects of the given resources and waits for
// them to go. It works on after ctx is cancelled, which is when it matters.
func (f *Fleet) Clean(ctx context.Context, resources ...string) error {
	ctx = context.WithoutCancel(ctx)
	asked := map[string]bool{}
	err := kube.Await(ctx, time.Minute, pollInterval, func() (pending error) {
		for _, resource := range resources {
			items, err := kube.List[struct{ Metadata kube.Meta }](ctx, f.Client, f.Path(resource), kube.Labelled(runLabel+"="+f.Run))
			if err != nil {
				return err
			}
			for _, item := range items {
				pending = fmt.Errorf("%s is still there", item.Metadata)
				path := f.Path(resource, item.Metadata.Name)
				if asked[path] {
					continue
				}
				if err := f.Client.Delete(ctx, path); err != nil {
					return err
				}
				asked[path] = true
			}
		}
		return pending
	})
	if err != nil {
		return fmt.Errorf("clean up: %w; finish with: kubectl -n %s delete %s -l %s=%s",
			err, f.Namespace, strings.Join(resources, ","), runLabel, f.Run)
	}
	return nil
}
