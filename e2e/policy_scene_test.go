package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/oracle"
)

// The namespaces of a policyScene. No hand-written policy is in the last two, and the daemons are told that the last holds routers.
const shop, office, park, routers = "shop", "office", "park", "routers"

// A policyScene is two dual-stack nodes that enforce policy. It tells the oracle all that it tells the API server.
type policyScene struct {
	*lab.Lab
	n1, n2 *lab.Node
	world  oracle.World
	pods   []*lab.APIPod
	made   int
	// hostPorts lead to a pod's port 80.
	hostPorts map[*lab.APIPod]int
}

// newPolicyScene starts no daemon.
func newPolicyScene(t *testing.T) *policyScene {
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true})
	s := &policyScene{Lab: l, n1: l.Nodes[0], n2: l.Nodes[1], hostPorts: map[*lab.APIPod]int{}}
	l.API.GrantPolicyRights()
	for _, name := range []string{shop, office, park, routers} {
		s.world.Namespaces = append(s.world.Namespaces, l.API.CreateNamespace(name, nil))
	}
	l.Outside.Listen(oracle.PortNumbers...)
	for _, n := range l.Nodes {
		s.world.Nodes = append(s.world.Nodes, n.Object())
		n.Listen(oracle.PortNumbers...)
		n.NFT(`table inet services {
			chain translate { type nat hook prerouting priority -100
				dnat ip prefix to ip daddr map { 10.43.0.0/16 : 10.42.0.0/16 }
				dnat ip6 prefix to ip6 daddr map { fd00:43::/56 : fd00:42::/56 }
			}
			chain hairpin { type nat hook postrouting priority 100; }
		}`)
	}
	return s
}

// serviceFor returns the address that each node translates to a pod's.
func serviceFor(pod netip.Addr) netip.Addr {
	return netip.MustParseAddr(strings.Replace(pod.String(), "42", "43", 1))
}

// start starts the daemons anew.
func (s *policyScene) start(b backendCase, fast bool, args ...string) {
	s.T.Helper()
	for _, n := range s.Nodes {
		n.KillDaemon()
		n.Args = slices.Concat(b.args(lab.Dual), []string{"--network-policy", "--network-policy-routers=" + routers}, args)
		if n.Caps = n.Caps[:2]; fast {
			n.EnableFastPath()
		}
	}
	s.StartDaemons()
	s.n1.WaitRoute(s.n2, b.link)
	s.n2.WaitRoute(s.n1, b.link)
}

// run lends the scene to a subtest, and then takes its pods and policies away.
func (s *policyScene) run(t *testing.T, name string, f func(*testing.T, *policyScene)) {
	t.Run(name, func(t *testing.T) {
		s.T = t
		f(t, s)
	})
	s.T = t
	if !s.API.Server.Running() {
		s.API.StartServer()
	}
	s.dropPolicies()
	for len(s.pods) > 0 {
		s.remove(s.pods[0])
	}
	for _, o := range s.world.Pods {
		s.API.Request("DELETE", lab.Pods(o.Namespace)+"/"+o.Name+"?gracePeriodSeconds=0", nil, nil)
	}
	s.world.Pods = nil
}

// schedule gives the Pod a name that no other has had, and a sandbox that listens.
func (s *policyScene) schedule(n *lab.Node, o *corev1.Pod) *lab.APIPod {
	s.T.Helper()
	s.made++
	o.Name = fmt.Sprint(o.Name, "-", s.made)
	p := n.Schedule(o)
	p.Listen(oracle.PortNumbers...)
	s.pods, s.world.Pods = append(s.pods, p), append(s.world.Pods, o)
	return p
}

func withRole(namespace, role string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: role, Namespace: namespace, Labels: map[string]string{"role": role}}}
}

// pod starts one with the label role.
func (s *policyScene) pod(n *lab.Node, namespace, role string) *lab.APIPod {
	s.T.Helper()
	return s.launch(s.schedule(n, withRole(namespace, role)))
}

func (s *policyScene) launch(p *lab.APIPod) *lab.APIPod {
	s.T.Helper()
	p.Launch()
	p.Node.NFT(`add rule inet services hairpin ip saddr %[1]s ip daddr %[1]s masquerade
		add rule inet services hairpin ip6 saddr %[2]s ip6 daddr %[2]s masquerade`, p.IP(lab.V4), p.IP(lab.V6))
	return p
}

// withHostPort goes before ADD.
func (s *policyScene) withHostPort(p *lab.APIPod) *lab.APIPod {
	s.hostPorts[p] = 20000 + s.made
	p.Runtime.CapabilityArgs["portMappings"] = []keys{
		{"hostPort": s.hostPorts[p], "containerPort": 80, "protocol": "tcp"},
		{"hostPort": s.hostPorts[p], "containerPort": 80, "protocol": "udp"},
	}
	return p
}

func (s *policyScene) remove(p *lab.APIPod) {
	s.T.Helper()
	p.Delete()
	s.forget(p)
}

func (s *policyScene) forget(p *lab.APIPod) {
	s.pods = slices.DeleteFunc(s.pods, func(q *lab.APIPod) bool { return q == p })
	s.world.Pods = slices.DeleteFunc(s.world.Pods, func(o *corev1.Pod) bool { return o == p.Object })
}

// relabel replaces the labels of the object at path.
func (s *policyScene) relabel(path string, o *metav1.ObjectMeta, labels map[string]string) {
	s.T.Helper()
	patch := keys{}
	for key := range o.Labels {
		patch[key] = nil
	}
	for key, value := range labels {
		patch[key] = value
	}
	var now metav1.PartialObjectMetadata
	s.API.Request("PATCH", path, keys{"metadata": keys{"labels": patch}}, &now)
	o.Labels = now.Labels
}

func (s *policyScene) setRole(p *lab.APIPod, role string) {
	s.T.Helper()
	s.relabel(p.Path(), &p.Object.ObjectMeta, map[string]string{"role": role})
}

// putPolicy creates an object in a collection, or replaces the one of its name, and returns the list with it.
func putPolicy[T metav1.Object](s *policyScene, collection string, list []T, o T) []T {
	s.T.Helper()
	const strict = "?fieldValidation=Strict"
	at := slices.IndexFunc(list, func(p T) bool { return p.GetName() == o.GetName() && p.GetNamespace() == o.GetNamespace() })
	// The oracle gets what was sent, without the server's defaults.
	var stored metav1.PartialObjectMetadata
	if at < 0 {
		s.API.Request("POST", collection+strict, o, &stored)
		list = append(list, o)
	} else {
		o.SetResourceVersion(list[at].GetResourceVersion())
		s.API.Request("PUT", collection+"/"+o.GetName()+strict, o, &stored)
		list[at] = o
	}
	o.SetResourceVersion(stored.ResourceVersion)
	return list
}

func (s *policyScene) put(p *networkingv1.NetworkPolicy) {
	s.world.Policies = putPolicy(s, lab.Policies(p.Namespace), s.world.Policies, p)
}

func (s *policyScene) putCluster(p *oracle.ClusterPolicy) {
	p.APIVersion, p.Kind = "policy.networking.k8s.io/v1beta1", "ClusterNetworkPolicy"
	s.world.ClusterPolicies = putPolicy(s, lab.ClusterPolicies, s.world.ClusterPolicies, p)
}

// policy takes a spec in YAML.
func (s *policyScene) policy(namespace, name, spec string) {
	s.T.Helper()
	p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	s.Must(yaml.UnmarshalStrict([]byte(spec), &p.Spec))
	s.put(p)
}

func (s *policyScene) clusterPolicy(name, spec string) {
	s.T.Helper()
	p := &oracle.ClusterPolicy{ObjectMeta: metav1.ObjectMeta{Name: name}}
	s.Must(yaml.UnmarshalStrict([]byte(spec), &p.Spec))
	s.putCluster(p)
}

func (s *policyScene) dropPolicy(i int) {
	p := s.world.Policies[i]
	s.API.Request("DELETE", lab.Policies(p.Namespace)+"/"+p.Name, nil, nil)
	s.world.Policies = slices.Delete(s.world.Policies, i, i+1)
}

func (s *policyScene) dropClusterPolicy(i int) {
	s.API.Request("DELETE", lab.ClusterPolicies+"/"+s.world.ClusterPolicies[i].Name, nil, nil)
	s.world.ClusterPolicies = slices.Delete(s.world.ClusterPolicies, i, i+1)
}

func (s *policyScene) dropPolicies() {
	for len(s.world.Policies) > 0 {
		s.dropPolicy(0)
	}
	for len(s.world.ClusterPolicies) > 0 {
		s.dropClusterPolicy(0)
	}
}
