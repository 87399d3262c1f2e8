package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/daemon/internal/kube"
)

// scene is a cluster for dry runs, which only read. The moves themselves are
// tested on a real one.
type scene struct {
	args             []string
	env              []corev1.EnvVar
	netConf, cniConf string
	confDir, ours    string
	image            string
	denied           string
	// podOwner is the DaemonSet of the node's flannel pod.
	podOwner string
	sidecar  bool
	node     corev1.Node
	options  Options
}

func newScene() *scene {
	s := &scene{
		args:     []string{"--ip-masq", "--kube-subnet-mgr", "--healthz-port=8081"},
		netConf:  `{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}`,
		cniConf:  `{"name": "cbr0", "plugins": [{"type": "flannel", "delegate": {"hairpinMode": true}}, {"type": "portmap"}]}`,
		confDir:  "/etc/cni/net.d",
		podOwner: "flannel",
		options:  Options{DryRun: true, Flannel: "ns/flannel", Timeout: time.Second},
	}
	s.node.Name, s.node.Labels = "n1", map[string]string{}
	s.node.Annotations = map[string]string{"flannel.alpha.coreos.com/public-ip": "192.0.2.1"}
	s.node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}
	s.node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	return s
}

func (s *scene) run(t *testing.T) (string, error) {
	set := func(name, mount string, c corev1.Container) object {
		c.VolumeMounts = []corev1.VolumeMount{{Name: "conf", MountPath: mount}}
		containers := []corev1.Container{c}
		if s.sidecar && name == "flannel" {
			containers = append(containers, corev1.Container{Name: "policy"})
		}
		return object{
			"metadata": object{"namespace": "ns", "name": name, "labels": object{"app.kubernetes.io/name": name}},
			"spec": object{"selector": object{}, "template": object{"spec": object{"containers": containers, "volumes": []object{
				{"name": "conf", "configMap": object{"name": name}}, {"name": "cni", "hostPath": object{"path": s.confDir}},
			}}}},
		}
	}
	pod := func(owner string) object {
		return object{"metadata": object{"ownerReferences": []object{{"name": owner, "controller": true}}}, "spec": object{"nodeName": "n1"}}
	}
	flannelData := object{"net-conf.json": s.netConf}
	if s.cniConf != "" {
		flannelData["cni-conf.json"] = s.cniConf
	}
	answers := map[string]any{
		"/apis/apps/v1/daemonsets": object{"items": []object{
			set("flannel", "/etc/kube-flannel/",
				corev1.Container{Image: s.image, Command: []string{"/opt/bin/flanneld"}, Args: s.args, Env: s.env}),
			set("flannel-arm", "/etc/kube-flannel/", corev1.Container{Command: []string{"flanneld"}}),
			set("k3snet", "/etc/k3snet", corev1.Container{Args: []string{"--config=/etc/k3snet/config.yaml"}}),
		}},
		"/api/v1/nodes":                            object{"items": []corev1.Node{s.node}},
		"/api/v1/namespaces/ns/pods":               object{"items": []object{pod(s.podOwner), pod("k3snet")}},
		"/api/v1/namespaces/ns/configmaps/flannel": object{"data": flannelData},
		"/api/v1/namespaces/ns/configmaps/k3snet":  object{"data": object{"config.yaml": "apiVersion: k3snet.io/v1alpha1\nkind: DaemonConfiguration\n" + s.ours}},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := answers[r.URL.Path]
		if strings.HasSuffix(r.URL.Path, "/selfsubjectaccessreviews") {
			var review struct {
				Spec struct{ ResourceAttributes struct{ Resource string } }
			}
			_ = json.NewDecoder(r.Body).Decode(&review)
			answer = object{"status": object{"allowed": review.Spec.ResourceAttributes.Resource != s.denied}}
		} else if r.Method != http.MethodGet || answer == nil {
			t.Errorf("a dry run sent %s %s", r.Method, r.URL)
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	defer server.Close()
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	api, err := kube.Connect("", server.URL)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = Run(context.Background(), api, s.options, &out)
	return out.String(), err
}

func TestIPv4ClusterGetsNoIPv6Masquerade(t *testing.T) {
	if out, err := newScene().run(t); err != nil || strings.Contains(out, "ipv6: true") {
		t.Errorf("got %v and:\n%s", err, out)
	}
}

func TestSettingsAreCarriedOver(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*scene)
		want []string
	}{
		"stock": {func(*scene) {}, []string{"10.244.0.0/16", "hostPortLoopback: true", "acceptRouted: true", "1 node: n1"}},
		"vxlan options": {func(s *scene) {
			s.netConf = `{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan", "VNI": 4096, "Port": 4789, "DirectRouting": true}}`
		}, []string{"vxlan:\n      vni: 4096", "port: 4789", "directRouting: true"}},
		"flannel's backend wins": {func(s *scene) { s.ours = "backend: host-gw\nfastPath: true\n" }, []string{"backend: vxlan"}},
		"policy stays off": {func(s *scene) { s.ours = "networkPolicy: true\n" },
			[]string{"networkPolicy is turned off", "\n    networkPolicy: false\n"}},
		"interface from a variable": {func(s *scene) {
			s.args, s.env = append(s.args, "--iface", "$(NIC)"), []corev1.EnvVar{{Name: "NIC", Value: "eth7"}}
		}, []string{"eth7"}},
		"interface per pod": {func(s *scene) {
			s.args, s.env = append(s.args, "--iface", "$(POD_IP)"), []corev1.EnvVar{{Name: "POD_IP", ValueFrom: &corev1.EnvVarSource{}}}
		}, []string{"--iface $(POD_IP) differs from pod to pod"}},
		"masquerade by the bridge plugin": {func(s *scene) { s.args = s.args[1:] }, []string{"masquerade stays on"}},
		"bridge": {func(s *scene) {
			s.cniConf = `{"name": "cbr0", "plugins": [{"type": "flannel", "delegate": {"bridge": "br7", "mtu": 1300}}]}`
		}, []string{"bridge: br7", "mtu: 1300", "hairpinMode: none"}},
		"a chained plugin that the operator has seen to": {func(s *scene) {
			s.cniConf, s.ours = strings.Replace(s.cniConf, "portmap", "istio", 1), "cni: {confFile: /etc/k3snet/conflist}\n"
		}, []string{"1 node: n1"}},
		"another DaemonSet's node": {func(s *scene) { s.podOwner = "flannel-arm" }, []string{"n1 is served by another flannel DaemonSet"}},
		"forced":                   {func(s *scene) { s.sidecar, s.cniConf, s.options.Force = true, "", true }, []string{"1 node: n1"}},
		"another address":          {func(s *scene) { s.node.Status.Addresses[0].Address = "198.51.100.1" }, []string{"node-public-ip=192.0.2.1"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene()
			c.edit(s)
			out, err := s.run(t)
			if err != nil || strings.Contains(out, "fastPath") || slices.ContainsFunc(c.want, func(w string) bool { return !strings.Contains(out, w) }) {
				t.Errorf("want %q, got %v and:\n%s", c.want, err, out)
			}
		})
	}
}

func TestWarnsOfAFlannelThatDeletesItsRules(t *testing.T) {
	for tag, want := range map[string]bool{
		"v0.24.4": false, "v0.25.0": true, "v0.25.7-build20241008": true, "v0.26.7@sha256:00": true, "v0.27.0": false, "v0.28.9": false,
	} {
		s := newScene()
		s.image = "example.com/flannel:" + tag
		if out, err := s.run(t); err != nil || strings.Contains(out, "deletes its rules when it stops") != want {
			t.Errorf("%s: got %v and:\n%s", tag, err, out)
		}
	}
}

func TestRefusals(t *testing.T) {
	const psk = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE="
	for want, edit := range map[string]func(*scene){
		"ipsec": func(s *scene) { s.netConf = `{"Network": "10.244.0.0/16", "Backend": {"Type": "ipsec"}}` },
		"wireguard.pskFile": func(s *scene) {
			s.netConf = `{"Network": "10.244.0.0/16", "Backend": {"Type": "wireguard", "PSK": "` + psk + `"}}`
		},
		"annotationPrefix":          func(s *scene) { s.args = append(s.args, "--kube-annotation-prefix=net.example.com") },
		`chains the plugin "istio"`: func(s *scene) { s.cniConf = strings.Replace(s.cniConf, "portmap", "istio", 1) },
		`names the network "pods"`:  func(s *scene) { s.cniConf = strings.Replace(s.cniConf, "cbr0", "pods", 1) },
		"cni.confDir":               func(s *scene) { s.confDir = "/var/lib/elsewhere" },
		"takeover turned on":        func(s *scene) { s.ours = "node: {takeover: true}\n" },
		"mode is disabled":          func(s *scene) { s.ours = "mode: disabled\n" },
		"may not patch nodes":       func(s *scene) { s.denied = "nodes" },
		"is not Ready":              func(s *scene) { s.node.Status.Conditions[0].Status = corev1.ConditionUnknown },
		`no DaemonSet "ns/other"`:   func(s *scene) { s.options.Flannel = "ns/other" },
		"several DaemonSets":        func(s *scene) { s.options.Flannel = "" },
		"cannot stop its flannel":   func(s *scene) { s.podOwner = "something" },
		"other containers":          func(s *scene) { s.sidecar = true },
		"no cni-conf.json":          func(s *scene) { s.cniConf = "" },
		"backend: vxlan": func(s *scene) {
			s.options.Rollback, s.ours, s.node.Labels["k3snet.io/takeover"] = true, "backend: host-gw\n", "true"
		},
	} {
		t.Run(want, func(t *testing.T) {
			s := newScene()
			edit(s)
			out, err := s.run(t)
			if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(out+text, psk) {
				t.Errorf("got %v and:\n%s", err, out)
			}
		})
	}
}
