// Package suite runs the upstream ClusterNetworkPolicy tests against the cluster in $KUBECONFIG.
package suite

import (
	"os"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/config"
	upstream "sigs.k8s.io/network-policy-api/conformance/utils/suite"
)

func TestConformance(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	rest, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	must(err)
	objects, err := client.New(rest, client.Options{})
	must(err)
	must(v1beta1.Install(objects.Scheme()))
	clientSet, err := kubernetes.NewForConfig(rest)
	must(err)

	s := upstream.New(upstream.Options{
		Client: objects, ClientSet: clientSet, KubeConfig: *rest, EnableAllSupportedFeatures: true,
		// Each denial is waited out twice, and the lab's round trips take under a millisecond.
		TimeoutConfig: config.TimeoutConfig{RequestTimeout: time.Second, NamespacesMustBeReady: 10 * time.Minute},
	})
	s.Setup(t)
	s.Run(t, tests.ConformanceTests)
}
