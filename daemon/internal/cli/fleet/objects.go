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
	// testName is that of `helm test`'s pod, and of the rights that stay if Helm is interrupted.
	testName = Name + "-test"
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

// objects returns the paths of all that an installation can have in the API. The record is last, for a run that is repeated.
func (f *Fleet) objects() (paths []string) {
	for _, c := range f.collections() {
		paths = append(paths, c.path+"/"+Name)
	}
	rbac := "/apis/" + rbacGroup + "/v1/"
	local := rbac + "namespaces/" + url.PathEscape(f.Namespace) + "/"
	for _, collection := range []string{
		f.Path("pods"), f.Path("serviceaccounts"), rbac + "clusterrolebindings", rbac + "clusterroles", local + "rolebindings", local + "roles",
	} {
		paths = append(paths, collection+"/"+testName)
	}
	return append(paths, f.Path("secrets", recordName))
}

func (f *Fleet) deleteAll(ctx context.Context, paths []string) error {
	for _, path := range paths {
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

// restore creates those of the record's objects that are missing, with the DaemonSet parked.
// It returns their paths in the order of deletion, also beside an error.
func (f *Fleet) restore(ctx context.Context, record map[string]kube.Object) (created []string, _ error) {
	selector := []string{"spec", "template", "spec", "nodeSelector"}
	labels, _, _ := unstructured.NestedMap(record["DaemonSet"], selector...)
	if labels == nil {
		labels = kube.Object{}
	}
	labels[parkKey] = "true"
	if err := unstructured.SetNestedMap(record["DaemonSet"], labels, selector...); err != nil {
		return nil, fmt.Errorf("read the Secret %s: %w", recordName, err)
	}
	for _, c := range slices.Backward(f.collections()) {
		if record[c.kind] == nil {
			continue
		}
		if err := f.Client.Create(ctx, c.path, record[c.kind], nil); err == nil {
			created = slices.Insert(created, 0, c.path+"/"+Name)
		} else if kube.Code(err) != http.StatusConflict {
			return created, fmt.Errorf("create the %s again: %w", c.kind, err)
		}
	}
	return created, f.read(ctx)
}
