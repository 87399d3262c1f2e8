package fleet

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// The chart's hooks, which outlast `helm uninstall`.
const (
	// recordName is the Secret with the manifest that Helm last applied.
	recordName = Name + "-uninstall"
	testPod    = Name + "-test"
)

// collection is where the manifest's object of one kind goes.
type collection struct{ kind, path string }

// collections come in the order of deletion: the rights go before the policy that narrows them.
func (f *Fleet) collections() []collection {
	rbac, admission := "/apis/"+rbacGroup+"/v1/", "/apis/"+admissionGroup+"/v1/"
	return []collection{
		{"DaemonSet", "/apis/apps/v1/namespaces/" + url.PathEscape(f.Namespace) + "/daemonsets"},
		{"ConfigMap", f.Path("configmaps")},
		{"ServiceAccount", f.Path("serviceaccounts")},
		{"ClusterRoleBinding", rbac + "clusterrolebindings"},
		{"ClusterRole", rbac + "clusterroles"},
		{"RoleBinding", rbac + "namespaces/default/rolebindings"},
		{"Role", rbac + "namespaces/default/roles"},
		{"ValidatingAdmissionPolicyBinding", admission + "validatingadmissionpolicybindings"},
		{"ValidatingAdmissionPolicy", admission + "validatingadmissionpolicies"},
	}
}

// deleteObjects deletes the manifest's objects, and then those at the further paths.
func (f *Fleet) deleteObjects(ctx context.Context, further ...string) error {
	var paths []string
	for _, c := range f.collections() {
		paths = append(paths, c.path+"/"+Name)
	}
	for _, path := range append(paths, further...) {
		if err := f.Client.Delete(ctx, path); err != nil {
			return fmt.Errorf("the manifest's objects are not all gone (use kubectl delete -f): %w", err)
		}
	}
	return nil
}

// readRecord returns the objects that Helm last applied, by kind. If there is no record, it returns none.
func (f *Fleet) readRecord(ctx context.Context) (map[string]kube.Object, error) {
	var secret struct{ Data map[string][]byte }
	if err := f.Client.Get(ctx, f.Path("secrets", recordName), &secret); err != nil && kube.Code(err) != http.StatusNotFound {
		return nil, fmt.Errorf("look for what Helm has left: %w", err)
	}
	objects := map[string]kube.Object{}
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(secret.Data["manifest"])); ; {
		var o kube.Object
		if err := decoder.Decode(&o); errors.Is(err, io.EOF) {
			return objects, nil
		} else if err != nil {
			return nil, fmt.Errorf("read the Secret %s: %w", recordName, err)
		}
		if u := (unstructured.Unstructured{Object: o}); u.GetName() == Name {
			objects[u.GetKind()] = o
		}
	}
}

// restore creates the record's objects, with the DaemonSet parked.
func (f *Fleet) restore(ctx context.Context, record map[string]kube.Object) error {
	selector := []string{"spec", "template", "spec", "nodeSelector"}
	labels, _, _ := unstructured.NestedMap(record["DaemonSet"], selector...)
	if labels == nil {
		labels = kube.Object{}
	}
	labels[parkKey] = "true"
	if err := unstructured.SetNestedMap(record["DaemonSet"], labels, selector...); err != nil {
		return fmt.Errorf("read the Secret %s: %w", recordName, err)
	}
	for _, c := range slices.Backward(f.collections()) {
		if record[c.kind] == nil {
			continue
		}
		if err := f.Client.Create(ctx, c.path, record[c.kind], nil); err != nil && kube.Code(err) != http.StatusConflict {
			return fmt.Errorf("create the %s again: %w", c.kind, err)
		}
	}
	return f.read(ctx)
}
