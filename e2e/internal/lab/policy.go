package lab

import (
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// ClusterPolicies is the path of the ClusterNetworkPolicies, once their CRD is installed.
const ClusterPolicies = "/apis/policy.networking.k8s.io/v1beta1/clusternetworkpolicies"

const crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

// Policies returns the path of a namespace's NetworkPolicies.
func Policies(namespace string) string {
	return "/apis/networking.k8s.io/v1/namespaces/" + namespace + "/networkpolicies"
}

// Pods returns the path of a namespace's Pods.
func Pods(namespace string) string { return "/api/v1/namespaces/" + namespace + "/pods" }

// InstallPolicyCRD installs the experimental CRD of ClusterNetworkPolicy, and waits until it is served.
func (a *API) InstallPolicyCRD() {
	l := a.Lab
	l.T.Helper()
	text, err := os.ReadFile(filepath.Join(Root(), ".tools", "clusternetworkpolicies.yaml"))
	if err != nil {
		LeaveOut(l.T, "needs the CRD of ClusterNetworkPolicy: scripts/tools.sh policy")
	}
	text, err = yaml.YAMLToJSON(text)
	l.Must(err)
	// One that was just removed may still be there.
	l.Eventually("the CRD is created", func() error { return a.TryRequest("POST", crds, string(text), nil) })
	l.Eventually("the CRD is served", func() error { return a.TryRequest("GET", ClusterPolicies, nil, nil) })
}

// RemovePolicyCRD deletes the CRD, which takes its policies along.
func (a *API) RemovePolicyCRD() {
	a.Lab.T.Helper()
	a.Request("DELETE", crds+"/clusternetworkpolicies.policy.networking.k8s.io", nil, nil)
}

// GrantPolicyRights gives the daemon what the chart adds for network policy.
func (a *API) GrantPolicyRights() {
	a.Lab.T.Helper()
	a.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", `{"metadata": {"name": "lab-policy"}, "rules": [
		{"apiGroups": [""], "resources": ["pods", "namespaces"], "verbs": ["get", "list", "watch"]},
		{"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["get", "list", "watch"]},
		{"apiGroups": ["policy.networking.k8s.io"], "resources": ["clusternetworkpolicies"], "verbs": ["get", "list", "watch"]}]}`, nil)
	a.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", `{"metadata": {"name": "lab-policy"},
		"subjects": [{"kind": "User", "name": "k3snet"}], "roleRef": {"kind": "ClusterRole", "name": "lab-policy"}}`, nil)
	a.Lab.Eventually("the rights are in force", func() error { return a.send("k3snet", "GET", "/api/v1/namespaces", nil, nil) })
}

// CreateNamespace creates one in which Pods can be created with no controller running.
func (a *API) CreateNamespace(name string, labels map[string]string) *corev1.Namespace {
	a.Lab.T.Helper()
	o := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}
	a.Request("POST", "/api/v1/namespaces", o, o)
	a.Request("POST", "/api/v1/namespaces/"+name+"/serviceaccounts", `{"metadata": {"name": "default"}}`, nil)
	return o
}

// APIPod is a Pod that the API server knows, and for which the test plays the kubelet.
type APIPod struct {
	*Pod
	// Object is what the API server last answered.
	Object *corev1.Pod
}

// Schedule creates a Pod on the node, and its sandbox. Add and Report are still to come.
func (n *Node) Schedule(o *corev1.Pod) *APIPod {
	n.Lab.T.Helper()
	o.Spec.NodeName = n.Name
	if o.Spec.Containers == nil {
		o.Spec.Containers = []corev1.Container{{Name: "main", Image: "none"}}
	}
	n.Lab.API.Request("POST", Pods(o.Namespace), o, o)
	p := &APIPod{n.NewPod(o.Name), o}
	p.Runtime.Args = [][2]string{
		{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", o.Namespace}, {"K8S_POD_NAME", o.Name}, {"K8S_POD_UID", string(o.UID)},
	}
	return p
}

// Path returns the Pod's in the API.
func (p *APIPod) Path() string { return Pods(p.Object.Namespace) + "/" + p.Name }

// Report writes the addresses from Add into the Pod's status.
func (p *APIPod) Report() {
	p.Lab.T.Helper()
	status := corev1.PodStatus{Phase: corev1.PodRunning, HostIP: p.Node.Addrs[0].Addr().String(), PodIP: p.Addrs[0].Addr().String()}
	for _, a := range p.Addrs {
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: a.Addr().String()})
	}
	p.Lab.API.Request("PATCH", p.Path()+"/status", map[string]any{"status": status}, p.Object)
}

// Launch is an Add that must succeed, and Report.
func (p *APIPod) Launch() *APIPod {
	p.Lab.T.Helper()
	p.Lab.Must(p.Add())
	p.Report()
	return p
}

// Delete is Remove, and the end of the Pod in the API.
func (p *APIPod) Delete() {
	p.Lab.T.Helper()
	p.Remove()
	p.Lab.API.Request("DELETE", p.Path()+"?gracePeriodSeconds=0", nil, nil)
}

// StartKubeRouter starts the policy engine of k3s, and waits until it has written its chains.
func (n *Node) StartKubeRouter() *Process {
	l := n.Lab
	l.T.Helper()
	p := n.Start(Cmd{Args: []string{
		Peer(l.T, "kube-router"), "--run-router=false", "--run-service-proxy=false", "--run-firewall=true", "--health-port=0",
		"--kubeconfig=" + l.API.Kubeconfig("admin"), "--hostname-override=" + n.Name, "--service-cluster-ip-range=10.43.0.0/16",
	}})
	l.Eventually("kube-router has written its chains", func() error {
		_, err := n.Try("iptables", "-S", "KUBE-ROUTER-FORWARD")
		return err
	})
	return p
}
