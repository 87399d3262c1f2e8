package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// chaosPolicy is the part of a chaos in which two pods in three are servers that hear only from a friend.
type chaosPolicy struct {
	friend, stranger *lab.APIPod
	pods             map[*lab.Pod]*lab.APIPod
}

func newChaosPolicy(l *lab.Lab) *chaosPolicy {
	l.API.GrantPolicyRights()
	l.API.CreateNamespace(shop, nil)
	l.API.CreateNamespace(park, nil)
	for _, n := range l.Nodes {
		n.Args = append(n.Args, "--network-policy")
	}
	return &chaosPolicy{pods: map[*lab.Pod]*lab.APIPod{}}
}

func (c *chaosPolicy) enforce(peer *lab.Node) {
	c.friend, c.stranger = peer.Schedule(withRole(park, "friend")).Launch(), peer.Schedule(withRole(park, "stranger")).Launch()
	peer.Lab.API.Request("POST", lab.Policies(shop), `{"metadata": {"name": "friends"}, "spec": {"podSelector": {},
		"ingress": [{"from": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"role": "friend"}}}]}]}}`, nil)
}

func (c *chaos) newPod(name string) *lab.Pod {
	if c.policy == nil {
		return c.node.NewPod(name)
	}
	o := withRole([]string{shop, shop, park}[c.made%3], "server")
	o.Name = name
	p := c.node.Schedule(o)
	c.policy.pods[p.Pod] = p
	return p.Pod
}

// report is the kubelet's, for a pod whose ADD has succeeded.
func (c *chaos) report(p *lab.Pod) {
	if c.policy == nil {
		return
	}
	for _, text := range strings.Fields(p.Sh(`ip -o addr show dev eth0 scope global | awk '{ print $4 }'`)) {
		p.Addrs = append(p.Addrs, netip.MustParsePrefix(text))
	}
	c.policy.pods[p].Report()
}

func (c *chaos) destroy(p *lab.Pod) {
	p.Destroy()
	if c.policy != nil {
		c.API.Request("DELETE", c.policy.pods[p].Path()+"?gracePeriodSeconds=0", nil, nil)
		delete(c.policy.pods, p)
	}
}

func (c *chaosPolicy) check(l *lab.Lab) {
	var knocks []lab.Knock
	var want []lab.Answer
	for _, p := range c.pods {
		for _, f := range l.Families() {
			to := netip.AddrPortFrom(p.IP(f), lab.Port)
			knocks = append(knocks, lab.Knock{From: c.friend.Host, To: to, Protocol: corev1.ProtocolTCP},
				lab.Knock{From: c.stranger.Host, To: to, Protocol: corev1.ProtocolTCP})
			want = append(want, lab.Opened, map[string]lab.Answer{shop: lab.Silence, park: lab.Opened}[p.Object.Namespace])
		}
	}
	l.Eventually("the policy holds", func() (err error) {
		for i, answer := range l.KnockAll(knocks, time.Second, func(i int) bool { return want[i] == lab.Opened }) {
			if answer != want[i] {
				err = errors.Join(err, fmt.Errorf("%v: %s, want %s", knocks[i], answer, want[i]))
			}
		}
		return err
	})
}
