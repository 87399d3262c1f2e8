package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/config"
)

func TestManifestsMatchTheChart(t *testing.T) {
	t.Parallel()
	lab.Need(t, "helm")
	dir := t.TempDir()
	cmd := exec.Command("scripts/manifests.sh", dir)
	cmd.Dir = lab.Root()
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, name := range []string{"k3snet.yaml", "k3snet-host.yaml", "k3snet-host-policy.yaml"} {
		if out, err := exec.Command("diff", filepath.Join(lab.Root(), "conf", name), filepath.Join(dir, name)).CombinedOutput(); err != nil {
			t.Errorf("conf/%s differs from the chart; run make manifests:\n%s", name, out)
		}
	}
}

func renderChart(t *testing.T, values string) (string, error) {
	out, err := exec.Command(lab.Need(t, "helm"), "template", filepath.Join(lab.Root(), "conf", "chart"), "--set", values).CombinedOutput()
	return string(out), err
}

// chartGrants lists all that the chart's objects may do beyond an ordinary pod,
// and checks that the daemon accepts the chart's configuration.
func chartGrants(t *testing.T, values string) (grants []string) {
	text, err := renderChart(t, values)
	if err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	for _, document := range strings.Split(text, "\n---\n") {
		var o struct {
			Kind string
			Data map[string]string
			Spec struct{ Template corev1.PodTemplateSpec }
		}
		if err := yaml.Unmarshal([]byte(document), &o); err != nil {
			t.Fatal(err)
		}
		switch o.Kind {
		case "ValidatingAdmissionPolicy":
			grants = append(grants, "policy")
		case "ConfigMap":
			file := filepath.Join(t.TempDir(), "config.yaml")
			if err := os.WriteFile(file, []byte(o.Data["config.yaml"]), 0o600); err != nil {
				t.Fatal(err)
			}
			if loaded, err := config.Load([]string{"--config=" + file}, nil); err != nil || loaded.Warnings != nil {
				t.Errorf("the daemon says of the chart's file: %v %q", err, loaded.Warnings)
			}
		}
		pod := o.Spec.Template.Spec
		for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
			if security := c.SecurityContext; pod.HostPID || security.Privileged != nil || !slices.Equal(security.Capabilities.Drop, []corev1.Capability{"ALL"}) {
				t.Errorf("%s is not confined", c.Name)
			}
			for _, capability := range c.SecurityContext.Capabilities.Add {
				grants = append(grants, c.Name+" "+string(capability))
			}
		}
		for _, v := range pod.Volumes {
			if v.HostPath != nil {
				grants = append(grants, v.HostPath.Path)
			} else if v.Secret != nil {
				grants = append(grants, "secret "+v.Secret.SecretName)
			}
		}
	}
	slices.Sort(grants)
	return grants
}

func TestChartGrantsOnlyWhatAFeatureNeeds(t *testing.T) {
	t.Parallel()
	const wireguard = "config.backend=wireguard,config.clusterCIDRs={10.42.0.0/16}"
	for _, c := range []struct {
		values       string
		more, absent []string
	}{
		{values: "config.mode=custom"},
		{values: "config.backend=null,config.mode=null,config.hostPortAddresses=null,config.clusterCIDRs=null"},
		{values: `conflist=\{\}`},
		{values: "config.fastPath=true", more: []string{"k3snet BPF", "k3snet PERFMON"}},
		{values: "dacOverride=true", more: []string{"k3snet DAC_OVERRIDE"}},
		{values: "k3sDataDir=/data/k3s/", more: []string{"/data/k3s/agent/etc/cni/net.d"}},
		{values: wireguard, more: []string{"/dev/net/tun"}},
		{values: wireguard + ",wireguard.userspaceFallback=false,wireguard.pskSecret=psk", more: []string{"secret psk"}},
		{values: "loadModules=false,admissionPolicy=false", absent: []string{"install SYS_MODULE", "policy"}},
		{"config.cni.binDir=/data/bin,config.cni.confDir=/data/conf", []string{"/data/bin", "/data/conf"}, []string{"/opt/cni/bin", "/etc/cni/net.d"}},
	} {
		want := slices.DeleteFunc(append(c.more,
			"install DAC_OVERRIDE", "install SYS_MODULE", "k3snet NET_ADMIN", "k3snet NET_RAW", "policy",
			"/etc/cni/net.d", "/opt/cni/bin", "/proc/sys/net", "/run/flannel", "/run/k3snet", "/run/xtables.lock", "/var/lib/cni", "/var/lib/k3snet",
		), func(grant string) bool { return slices.Contains(c.absent, grant) })
		slices.Sort(want)
		if diff := cmp.Diff(want, chartGrants(t, c.values)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", c.values, diff)
		}
	}
}

func TestChartRefusesWhatItWouldIgnore(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{
		"podCidr=10.244.0.0/16":                                     "podCidr",
		"config.backend=udp":                                        "backend",
		"args={--cni-bin-dir=/x}":                                   "belongs under config",
		"config.health.bind={eth1}":                                 "the kubelet probes",
		"config.networkPolicy=false,config.networkPolicyAudit=true": "need config.networkPolicy=true",
		"config.fastpath=true":                                      "'fastpath' not allowed",
		"config.backend=wireguard":                                  "needs config.clusterCIDRs",
		"config.vxlan.port=70000":                                   "/config/vxlan/port",
		"config.clusterCIDRs={10.42.0.1/16}":                        "10.42.0.1/16 has host bits set",
		"config.mode=custom,conflist=x":                             "installs no conflist",
		"metrics.enabled=true,config.metrics.bind={localhost}":      "holds only loopback",
		"metrics.podMonitor.enabled=true,hostInstall=true":          "there are none",
		"podLabels.app\\.kubernetes\\.io/name=x":                    "selects the pods",
		"image.digest=abc":                                          "/image/digest",
		"kubeAPIURL=192.168.0.1:6443":                               "kubeAPIURL",
	} {
		if out, err := renderChart(t, values); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v, want an error about %q:\n%.500s", values, err, want, out)
		}
	}
}

func TestChartShapesThePod(t *testing.T) {
	t.Parallel()
	digest := "sha256:" + strings.Repeat("a", 64)
	text, err := renderChart(t, "image.digest="+digest+",podLabels.team=net,extraEnv[0].name=FLANNELD_BGP_ASN,extraEnv[0].value=as1,"+
		"config.bgp.peers={gateway=2},affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution[0].weight=7,"+
		"metrics.enabled=true,config.metrics.port=9000")
	if err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	pod := chartObjects[appsv1.DaemonSet](t, text, "DaemonSet")[0].Spec.Template
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.Image != "localhost/k3snet@"+digest || !slices.Contains(c.Env, corev1.EnvVar{Name: "FLANNELD_BGP_ASN", Value: "as1"}) {
			t.Errorf("%s runs %s with %v", c.Name, c.Image, c.Env)
		}
	}
	if pod.Labels["team"] != "net" || pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].Weight != 7 ||
		!slices.Equal(pod.Spec.Containers[0].Ports, []corev1.ContainerPort{{Name: "metrics", ContainerPort: 9000}}) {
		t.Errorf("the pod is %v", pod)
	}
	if strings.Contains(text, "helm.sh/hook") {
		t.Error("with no cluster to talk to, the chart has hooks, which kubectl would apply for good")
	}
}
