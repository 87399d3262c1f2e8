package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/config"
)

func TestHelmKeepsPolicyAsItWasFromRelease(t *testing.T) {
	t.Parallel()
	lab.Need(t, "helm")
	releases := lab.Releases(t)
	l := lab.New(t, lab.Options{Nodes: 1, API: true, NoDaemon: true, NoPlugin: true})
	charts := strings.NewReplacer("NEW", "net "+lab.Root()+"/conf/chart", "OLD", "net "+releases[0].Dir+"/conf/chart")
	env := []string{"KUBECONFIG=" + l.API.Kubeconfig("admin"), "HOME=" + l.Dir}
	const configMap = "/api/v1/namespaces/kube-system/configmaps/k3snet"
	// helm runs commands, and checks both the setting and the rights after the last.
	helm := func(want bool, commands ...string) {
		t.Helper()
		for _, command := range commands {
			args := append([]string{"helm", "--namespace=kube-system"}, strings.Fields(charts.Replace(command))...)
			_, err := l.API.Exec(lab.Cmd{Args: args, Env: env})
			l.Must(err)
		}
		var roles rbacv1.ClusterRoleList
		l.API.Request("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles?labelSelector=app.kubernetes.io/name", nil, &roles)
		if len(roles.Items) != 1 || strings.Contains(roles.String(), "pods") != want {
			t.Errorf("after %q, policy should be %t, and the roles are %v", commands, want, roles.Items)
		} else if roles.Items[0].Name == "k3snet" {
			var file corev1.ConfigMap
			l.API.Request("GET", configMap, nil, &file)
			if c, err := config.Parse([]byte(file.Data["config.yaml"])); err != nil || c.NetworkPolicy != want {
				t.Errorf("after %q, policy should be %t: %v in %s", commands, want, err, file.Data)
			}
		}
	}
	helm(false, "install OLD", "upgrade NEW --reuse-values")
	helm(false, "upgrade NEW")
	helm(true, "upgrade NEW --set config.networkPolicy=true")
	helm(true, "upgrade NEW --reset-values")
	helm(true, "uninstall net", "upgrade --install NEW")
	helm(true, "upgrade NEW --reuse-values")
	l.API.Request("DELETE", configMap, nil, nil)
	helm(true, "upgrade NEW --set maxUnavailable=2")
	helm(false, "upgrade NEW --set config.networkPolicy=false")
	helm(false, "upgrade NEW --reset-values")
	helm(false, "uninstall net", "install NEW --set k3sDataDir=/data")
	helm(false, "uninstall net", "install NEW --set hostInstall=true")
	helm(true, "upgrade NEW --set hostInstall=true,config.networkPolicy=true", "upgrade NEW --set hostInstall=true")
}

func TestDoctorOnPolicyEngines(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	n := l.Nodes[0]
	l.API.InstallPolicyCRD()
	l.API.Request("POST", lab.ClusterPolicies, `{"apiVersion": "policy.networking.k8s.io/v1beta1", "kind": "ClusterNetworkPolicy",
		"metadata": {"name": "all"}, "spec": {"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}}}`, nil)
	wantOnly(n, "network-policies", `\(1\), such as all, .*--network-policy`, "--kubeconfig="+l.API.Kubeconfig("admin"))

	n.KillDaemon()
	n.Args = append(n.Args, "--network-policy")
	n.LaunchDaemon()
	wantFinding(n, "rbac", "list pods, .*watch clusternetworkpolicies, get pods => .*k3snet-host-policy.yaml")
	l.API.GrantPolicyRights()
	if d := wantNoFinding(n); d.Notes != nil {
		t.Errorf("with k3snet alone, the notes are %q", d.Notes)
	}
	n.NFT("add table ip kube-router-filter-ipv4; add chain ip kube-router-filter-ipv4 forward")
	if d := wantNoFinding(n); len(d.Notes) != 1 || !strings.Contains(d.Notes[0], "--disable-network-policy") {
		t.Errorf("beside kube-router, the notes are %q", d.Notes)
	}
}
