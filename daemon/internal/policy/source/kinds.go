package source

import (
	"context"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/kube/watch"
)

// Policies are read as JSON, in which a field that we do not know shows. They are listed as they are now, since an older
// list would undo what the daemon enforced before it restarted.
var networkPolicies = watch.Resource{
	Kind: "NetworkPolicies", Path: "/apis/networking.k8s.io/v1/networkpolicies", JSON: true, Latest: true,
	Sample: watch.Named("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", "k3snet"),
}

const (
	clusterKind, clusterGroup = "ClusterNetworkPolicies", "/apis/policy.networking.k8s.io"
	// pollCRD is the least time between two looks for the CRD, and half of the longest.
	pollCRD = 4 * time.Second
)

// clusterVersions have one schema. The first that is served is read.
var clusterVersions = []string{"v1beta1", "v1alpha2"}

func clusterPolicies(version string) watch.Resource {
	path := clusterGroup + "/" + version + "/clusternetworkpolicies"
	return watch.Resource{Kind: clusterKind, Path: path, Sample: watch.Named(path, "k3snet"), JSON: true, Latest: true, Optional: true}
}

// followClusterPolicies follows them while their CRD is there, and waits for it while it is not.
func (s *Source) followClusterPolicies(ctx context.Context) {
	for ctx.Err() == nil {
		for _, version := range clusterVersions {
			watch.New(s.client, clusterPolicies(version), decodeClusterPolicy, s.clusterWide).Follow(ctx)
		}
		absent, err := s.confirmAbsence(ctx)
		switch {
		case ctx.Err() != nil:
		case absent:
			s.clusterWide.Replace(nil)
			s.awaitCRD(ctx)
		default:
			s.clusterWide.SetErr(err, false)
			pause(ctx, pollCRD/8)
		}
	}
}

// awaitCRD returns once the CRD may be there. Each look is one request, which needs no rights and is answered from memory.
func (s *Source) awaitCRD(ctx context.Context) {
	type version struct{ Version string }
	ours := func(v version) bool { return slices.Contains(clusterVersions, v.Version) }
	for pause(ctx, pollCRD) {
		var group struct{ Versions []version }
		err := s.client.Get(ctx, clusterGroup, &group)
		if err != nil && kube.Code(err) != http.StatusNotFound || slices.ContainsFunc(group.Versions, ours) {
			return
		}
	}
}

// confirmAbsence tells the API server's 404 from that of a proxy which has lost its server, and finds nothing at all.
func (s *Source) confirmAbsence(ctx context.Context) (bool, error) {
	if err := s.client.Get(ctx, networkPolicies.Sample, nil); err != nil {
		return false, err
	}
	for _, version := range clusterVersions {
		if err := s.client.Get(ctx, clusterPolicies(version).Sample, nil); kube.Code(err) != http.StatusNotFound {
			return false, err
		}
	}
	err := s.client.Get(ctx, networkPolicies.Sample, nil)
	return err == nil, err
}

// pause waits for least to twice that, and reports whether ctx goes on.
func pause(ctx context.Context, least time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(least + rand.N(least)):
		return true
	}
}

// Count returns how many policies there are, of both kinds, and the name of one. After an error, which kube.Refused
// knows if it is about rights, it returns those found so far.
func Count(ctx context.Context, client *kube.Client) (n int, example string, err error) {
	count := func(r watch.Resource) error {
		var page struct {
			Metadata struct{ RemainingItemCount int }
			Items    []struct{ Metadata kube.Meta }
		}
		err := client.Get(ctx, r.Path+"?limit=1", &page)
		if n == 0 && len(page.Items) > 0 {
			example = page.Items[0].Metadata.String()
		}
		n += len(page.Items) + page.Metadata.RemainingItemCount
		return err
	}
	if err := count(networkPolicies); err != nil {
		return 0, "", err
	}
	for _, version := range clusterVersions {
		if err := count(clusterPolicies(version)); kube.Code(err) != http.StatusNotFound {
			return n, example, err
		}
	}
	return n, example, nil
}

// Rights returns those that a Source needs.
func Rights() (rights []kube.Right) {
	for _, r := range [][2]string{
		{"", "pods"}, {"", "namespaces"}, {"networking.k8s.io", "networkpolicies"}, {"policy.networking.k8s.io", "clusternetworkpolicies"},
	} {
		for _, verb := range []string{"list", "watch"} {
			rights = append(rights, kube.Right{Verb: verb, Group: r[0], Resource: r[1]})
		}
	}
	return append(rights, kube.Right{Verb: "get", Resource: "pods"})
}
