package e2e

import (
	"fmt"
	"math/rand/v2"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/oracle"
)

// TestPolicyAgreesWithOracle takes K3SNET_POLICY_STEPS and K3SNET_POLICY_SEED.
func TestPolicyAgreesWithOracle(t *testing.T) {
	t.Parallel()
	steps, seed := envNumber(t, "K3SNET_POLICY_STEPS", 4), envNumber(t, "K3SNET_POLICY_SEED", 1)
	s := newPolicyScene(t)
	s.API.InstallPolicyCRD()
	flags := map[string][]string{"host-gw": {"--firewall-mode=iptables", "--hairpin-mode=promiscuous-bridge"}}
	for i, b := range []backendCase{caseVXLAN, caseHostGW, caseWireGuard} {
		for j, path := range []string{"", "-fast-path"} {
			s.run(t, b.name+path, func(t *testing.T, s *policyScene) {
				s.start(b, path != "", flags[b.name+path]...)
				random := rand.New(rand.NewPCG(uint64(seed), uint64(2*i+j)))
				w := &policyWalk{s, &oracle.Generator{Rand: random, Namespaces: []string{shop, office, park}}}
				w.populate()
				for range steps {
					w.replacePolicies()
					w.agree()
				}
				w.walk(t, steps)
			})
		}
	}
}

// A policyWalk makes random changes to a scene.
type policyWalk struct {
	*policyScene
	g *oracle.Generator
}

func (w *policyWalk) populate() {
	for i := range w.g.Namespaces {
		w.relabelNamespace(w.world.Namespaces[i])
	}
	for _, n := range w.Nodes {
		w.relabelNode(n.Name)
	}
	for i := range 6 {
		w.addPod(w.Nodes[i%2])
	}
}

func (w *policyWalk) replacePolicies() {
	w.dropPolicies()
	for range 5 {
		w.changePolicy()
	}
	for range w.g.IntN(5) {
		w.changeClusterPolicy()
	}
}

// walk changes one object at a time.
func (w *policyWalk) walk(t *testing.T, steps int) {
	// What one end has denied before a change and denies after it is denied throughout. A new pod's packets had no past in which
	// they were allowed. Two steps count, since a change that the other end hides may still be on its way.
	type knockAt struct {
		lab.Knock
		ingress bool
	}
	lastAllowed := map[knockAt]int{}
	trials, sent, denied := w.agree(), 0, 0
	for step := 1; step <= steps; step++ {
		for _, k := range trials {
			for ingress, v := range map[bool]oracle.Verdict{false: k.egress, true: k.ingress} {
				if v.Allowed {
					lastAllowed[knockAt{k.Knock, ingress}] = step
				}
			}
			if sent++; !k.allowed() {
				denied++
			}
		}
		t.Logf("step %d: %s", step, w.change())
		keptClosed := func(v oracle.Verdict, k knockAt) bool {
			last, ever := lastAllowed[k]
			return !v.Allowed && (!ever || last < step-1)
		}
		trials = w.agree(func(k trial) bool {
			return keptClosed(k.egress, knockAt{k.Knock, false}) || keptClosed(k.ingress, knockAt{k.Knock, true})
		})
	}
	t.Logf("%d of %d knocks were denied", denied, sent)
	for _, n := range w.Nodes {
		n.Run("nft", "list", "ruleset")
	}
}

func (w *policyWalk) change() string {
	switch roll := w.g.IntN(20); {
	case roll < 5:
		return w.changePolicy()
	case roll < 9:
		return w.changeClusterPolicy()
	case roll < 12:
		p := oracle.Pick(w.g, w.pods)
		w.relabel(p.Path(), &p.Object.ObjectMeta, w.g.Labels())
		return "new labels for the pod " + p.Name
	case roll < 14:
		return w.relabelNamespace(w.world.Namespaces[w.g.IntN(len(w.g.Namespaces))])
	case roll < 15:
		return w.relabelNode(oracle.Pick(w.g, w.Nodes).Name)
	case roll < 16:
		return w.addBystander()
	case len(w.pods) <= 5+w.g.IntN(3):
		return w.addPod(oracle.Pick(w.g, w.Nodes))
	}
	p := oracle.Pick(w.g, w.pods)
	w.remove(p)
	return "removed the pod " + p.Name
}

// drawBlocks has the next policy's blocks lie around today's addresses.
func (w *policyWalk) drawBlocks() {
	w.g.Addrs = nil
	for _, f := range w.Families() {
		w.g.Addrs = append(w.g.Addrs, w.n1.IP(f), w.n2.IP(f), w.Outside.IP(f))
		for _, p := range w.pods {
			w.g.Addrs = append(w.g.Addrs, p.IP(f))
		}
	}
}

func (w *policyWalk) changePolicy() string {
	if count := len(w.world.Policies); count > 3+w.g.IntN(4) {
		w.dropPolicy(w.g.IntN(count))
		return "removed a NetworkPolicy"
	}
	w.drawBlocks()
	p := w.g.Policy(fmt.Sprint("p", w.g.IntN(2)))
	w.put(p)
	return "wrote " + p.Namespace + "/" + p.Name
}

func (w *policyWalk) changeClusterPolicy() string {
	if count := len(w.world.ClusterPolicies); count > 1+w.g.IntN(4) {
		w.dropClusterPolicy(w.g.IntN(count))
		return "removed a ClusterNetworkPolicy"
	}
	w.drawBlocks()
	p := w.g.ClusterPolicy(fmt.Sprint("c", w.g.IntN(5)))
	w.putCluster(p)
	return "wrote " + p.Name
}

func (w *policyWalk) relabelNamespace(ns *corev1.Namespace) string {
	w.relabel("/api/v1/namespaces/"+ns.Name, &ns.ObjectMeta, w.g.Labels())
	return "new labels for the namespace " + ns.Name
}

func (w *policyWalk) relabelNode(name string) string {
	for _, n := range w.world.Nodes {
		if n.Name == name {
			w.relabel("/api/v1/nodes/"+name, &n.ObjectMeta, w.g.Labels())
		}
	}
	return "new labels for the node " + name
}

func (w *policyWalk) addPod(n *lab.Node) string {
	p := w.schedule(n, w.g.Pod("pod"))
	if w.g.IntN(2) == 0 {
		w.withHostPort(p)
	}
	return "added the pod " + w.launch(p).Name
}

// addBystander adds a Pod whose labels must not count: a finished one with a live pod's addresses, or one on a node's network.
func (w *policyWalk) addBystander() string {
	w.made++
	o, twin := w.g.Pod(fmt.Sprint("bystander-", w.made)), oracle.Pick(w.g, w.pods)
	o.Spec = corev1.PodSpec{NodeName: twin.Node.Name, Containers: []corev1.Container{{Name: "main", Image: "none"}}}
	o.Spec.HostNetwork = w.g.IntN(2) == 0
	status, host := corev1.PodStatus{Phase: corev1.PodSucceeded}, twin.Host
	if o.Spec.HostNetwork {
		status.Phase, host = corev1.PodRunning, twin.Node.Host
	}
	status.PodIP, status.PodIPs = host.IP(lab.V4).String(), []corev1.PodIP{{IP: host.IP(lab.V4).String()}, {IP: host.IP(lab.V6).String()}}
	w.API.Request("POST", lab.Pods(o.Namespace), o, nil)
	w.API.Request("PATCH", lab.Pods(o.Namespace)+"/"+o.Name+"/status", keys{"status": status}, o)
	w.world.Pods = append(w.world.Pods, o)
	return "added " + o.Name
}
