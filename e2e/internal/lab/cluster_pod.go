package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

const podsPath = "/api/v1/namespaces/default/pods"

// KubePod is a pod that the kubelet runs. After Wait its Host is the pod's
// network namespace, which serves Port like any pod of the lab.
type KubePod struct {
	*Host
	Node    *Node
	name    string
	cluster *Cluster
}

// CreatePod creates a pod of PauseImage, labelled pod=name, and does not wait.
// The edits may add annotations, host ports and so on.
func (c *Cluster) CreatePod(n *Node, name string, edits ...func(*corev1.Pod)) *KubePod {
	c.T.Helper()
	o := &corev1.Pod{Spec: corev1.PodSpec{
		NodeName:                      n.Name,
		Containers:                    []corev1.Container{{Name: "main", Image: PauseImage}},
		DNSPolicy:                     corev1.DNSDefault,
		AutomountServiceAccountToken:  new(false),
		TerminationGracePeriodSeconds: new(int64(1)),
	}}
	o.Name, o.Labels = name, map[string]string{"pod": name}
	for _, edit := range edits {
		edit(o)
	}
	c.API.Request("POST", podsPath, o, nil)
	p := &KubePod{Node: n, name: name, cluster: c}
	c.pods = append(c.pods, p)
	return p
}

// AddPod is CreatePod and Wait.
func (c *Cluster) AddPod(n *Node, name string, edits ...func(*corev1.Pod)) *KubePod {
	c.T.Helper()
	p := c.CreatePod(n, name, edits...)
	p.Wait()
	return p
}

// WithHostPort is an edit that maps a TCP and a UDP host port to Port.
func WithHostPort(port int32) func(*corev1.Pod) {
	return func(o *corev1.Pod) {
		for _, protocol := range []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP} {
			o.Spec.Containers[0].Ports = append(o.Spec.Containers[0].Ports, corev1.ContainerPort{HostPort: port, ContainerPort: Port, Protocol: protocol})
		}
	}
}

// Object returns the Pod as the API has it now.
func (p *KubePod) Object() *corev1.Pod {
	p.cluster.T.Helper()
	o := &corev1.Pod{}
	p.cluster.API.Request("GET", podsPath+"/"+p.name, nil, o)
	return o
}

// Wait waits until the pod is ready, and enters its network namespace.
func (p *KubePod) Wait() {
	c := p.cluster
	c.T.Helper()
	p.release()
	c.Within(2*Patience, "the pod "+p.name+" is ready", func() error {
		status := p.Object().Status
		ready := func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }
		if !slices.ContainsFunc(status.Conditions, ready) {
			return fmt.Errorf("it is %s: %+v", status.Phase, status.ContainerStatuses)
		}
		return p.enter(status.PodIP)
	})
	p.Serve(Port)
}

// enter finds the namespace that holds ip among those of the node's runtime.
func (p *KubePod) enter(ip string) error {
	c := p.cluster
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/root/run/netns/*", c.inits[p.Node].Pid))
	for _, path := range paths {
		ns, err := os.Open(path)
		if err != nil {
			continue
		}
		h := &Host{Name: p.name, Lab: c.Lab, net: ns}
		err = h.Do(func() error {
			addrs, err := net.InterfaceAddrs()
			for _, a := range addrs {
				if prefix := netip.MustParsePrefix(a.String()); prefix.Addr().IsGlobalUnicast() {
					h.Addrs = append(h.Addrs, prefix)
				}
			}
			return err
		})
		if err == nil && slices.ContainsFunc(h.Addrs, func(a netip.Prefix) bool { return a.Addr().String() == ip }) {
			p.Host = c.track(h)
			return nil
		}
		_ = ns.Close()
	}
	return fmt.Errorf("no namespace on %s has its address %s", p.Node.Name, ip)
}

// release lets go of the namespace, which would otherwise outlive the pod.
func (p *KubePod) release() {
	if p.Host != nil {
		p.close()
	}
}

// DeletePods deletes pods, or with none given all that CreatePod made, and
// waits until the kubelet has torn them down.
func (c *Cluster) DeletePods(pods ...*KubePod) {
	c.T.Helper()
	if pods == nil {
		pods = slices.Clone(c.pods)
	}
	for _, p := range pods {
		p.release()
		c.API.Request("DELETE", podsPath+"/"+p.name, nil, nil)
	}
	c.pods = slices.DeleteFunc(c.pods, func(p *KubePod) bool { return slices.Contains(pods, p) })
	c.Eventually("the pods are gone", func() error {
		var left corev1.PodList
		c.API.Request("GET", podsPath, nil, &left)
		for _, o := range left.Items {
			if slices.ContainsFunc(pods, func(p *KubePod) bool { return p.name == o.Name }) {
				return errors.New(o.Name + " is still there")
			}
		}
		return nil
	})
}

// Service leads to one pod's Port, by TCP and UDP, in every family.
type Service struct {
	// NodePort is the same for both protocols.
	NodePort int
	addrs    []netip.Addr
}

// IP returns the ClusterIP of a family, on which the port is Port.
func (s Service) IP(f Family) netip.Addr {
	return s.addrs[slices.IndexFunc(s.addrs, func(a netip.Addr) bool { return FamilyOf(a) == f })]
}

// AddService creates a NodePort Service. With local set, its
// externalTrafficPolicy is Local. kube-proxy takes a moment to follow.
func (c *Cluster) AddService(name string, backend *KubePod, local bool) Service {
	c.T.Helper()
	o := &corev1.Service{Spec: corev1.ServiceSpec{
		Type:           corev1.ServiceTypeNodePort,
		Selector:       map[string]string{"pod": backend.name},
		IPFamilyPolicy: new(corev1.IPFamilyPolicyPreferDualStack),
		Ports:          []corev1.ServicePort{{Name: "tcp", Port: Port}, {Name: "udp", Port: Port, Protocol: corev1.ProtocolUDP}},
	}}
	o.Name = name
	if local {
		o.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}
	c.API.Request("POST", "/api/v1/namespaces/default/services", o, o)
	s := Service{NodePort: int(o.Spec.Ports[0].NodePort)}
	for _, ip := range o.Spec.ClusterIPs {
		s.addrs = append(s.addrs, netip.MustParseAddr(ip))
	}
	return s
}
