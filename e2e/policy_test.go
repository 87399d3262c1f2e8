package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A policy engine lets only friend reach target, both on the first node.
type policyEngine func(l *lab.Lab) (enforce func(target, friend *lab.Pod))

// shapedLikeKubeRouter writes rules as k3s's policy controller does: a jump in
// first place, a chain per pod, and a mark for what may be accepted.
func shapedLikeKubeRouter(l *lab.Lab) func(target, friend *lab.Pod) {
	n := l.Nodes[0]
	n.Sh(`iptables -N KUBE-ROUTER-FORWARD; iptables -I FORWARD 1 -j KUBE-ROUTER-FORWARD
		iptables -A FORWARD -m mark --mark 0x20000/0x20000 -j ACCEPT`)
	return func(target, friend *lab.Pod) {
		n.Sh(`iptables -N KUBE-POD-FW
			iptables -A KUBE-POD-FW -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
			iptables -A KUBE-POD-FW -m conntrack --ctstate INVALID -j DROP
			iptables -A KUBE-POD-FW -s %[2]s -j MARK --set-xmark 0x10000/0x10000
			iptables -A KUBE-POD-FW -m mark ! --mark 0x10000/0x10000 -j REJECT
			iptables -A KUBE-POD-FW -j MARK --set-xmark 0x20000/0x30000
			iptables -A KUBE-ROUTER-FORWARD -d %[1]s -m physdev --physdev-is-bridged -j KUBE-POD-FW
			iptables -A KUBE-ROUTER-FORWARD -d %[1]s -j KUBE-POD-FW`, target.IP(lab.V4), friend.IP(lab.V4))
	}
}

func realKubeRouter(l *lab.Lab) func(target, friend *lab.Pod) {
	n := l.Nodes[0]
	n.StartKubeRouter()
	return func(target, friend *lab.Pod) {
		l.API.Request(http.MethodPost, "/api/v1/namespaces/default/serviceaccounts", `{"metadata": {"name": "default"}}`, nil)
		for _, p := range []*lab.Pod{target, friend} {
			l.API.Request(http.MethodPost, "/api/v1/namespaces/default/pods", fmt.Sprintf(`{"metadata": {"name": %[1]q, "labels": {"role": %[1]q}},
				"spec": {"nodeName": %q, "containers": [{"name": "c", "image": "none"}]}}`, p.Name, n.Name), nil)
			l.API.Request(http.MethodPatch, "/api/v1/namespaces/default/pods/"+p.Name+"/status", fmt.Sprintf(
				`{"status": {"phase": "Running", "hostIP": %q, "podIP": %[2]q, "podIPs": [{"ip": %[2]q}]}}`, n.IP(lab.V4), p.IP(lab.V4)), nil)
		}
		l.API.Request(http.MethodPost, "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", fmt.Sprintf(`{"metadata": {"name": "friends"},
			"spec": {"podSelector": {"matchLabels": {"role": %q}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"role": %q}}}]}]}}`,
			target.Name, friend.Name), nil)
	}
}

func TestNetworkPolicyHolds(t *testing.T) {
	t.Parallel()
	for name, engine := range map[string]policyEngine{"same-shape": shapedLikeKubeRouter, "kube-router": realKubeRouter} {
		for _, first := range []string{"k3snet", "engine"} {
			t.Run(name+"/"+first+"-first", func(t *testing.T) {
				t.Parallel()
				if name == "kube-router" {
					lab.Peer(t, name)
				}
				l := lab.New(t, lab.Options{Nodes: 2, API: name == "kube-router", NoDaemon: true})
				n1, n2 := l.Nodes[0], l.Nodes[1]
				n1.Sh("iptables -P FORWARD DROP; echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables")
				if first == "k3snet" {
					l.StartDaemons()
				}
				enforce := engine(l)
				l.StartDaemons()
				target, friend := n1.AddPod("target"), n1.AddPod("friend")
				strangers := []*lab.Pod{n1.Pod(), n2.Pod()}
				for _, p := range strangers {
					p.WaitReach(target.IP(lab.V4))
				}

				enforce(target, friend)
				holds := func() error {
					errs := []error{friend.SeenAs(target.IP(lab.V4), friend.IP(lab.V4)), target.SeenAs(n2.Pod().IP(lab.V4), target.IP(lab.V4))}
					for _, p := range strangers {
						if _, err := p.TCP(target.IP(lab.V4), lab.Port); err == nil {
							errs = append(errs, fmt.Errorf("a pod of %s got through", p.Node.Name))
						}
					}
					return errors.Join(errs...)
				}
				l.Eventually("the policy holds", holds)
				n1.RestartDaemon()
				l.Must(holds())
				l.CheckTraffic()
			})
		}
	}
}
