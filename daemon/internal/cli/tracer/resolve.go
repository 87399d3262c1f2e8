package tracer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/whois"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
)

// A course is a question with all of its names looked up.
type course struct {
	from, to whois.Party
	// fromNode is set for a pod in its node's network.
	fromNode bool
	protocol trace.Protocol
	port     uint16
	service  *trace.Service
	// likely are the nodes that the packet may go to.
	likely []string
}

type resolver struct {
	q Question
	course
	api   *kube.Client
	names *whois.Directory
	// sources are the pod's addresses in the families that may be used.
	sources []netip.Addr
}

func resolve(ctx context.Context, api *kube.Client, names *whois.Directory, q Question, families []inet.Family) (course, error) {
	pod, err := getPod(ctx, api, q.from)
	if err != nil {
		return course{}, err
	}
	r := resolver{q: q, api: api, names: names}
	r.sources = slices.DeleteFunc(pod.Addresses(), func(a netip.Addr) bool { return !slices.Contains(families, inet.FamilyOf(a)) })
	if q.to.Address.IsValid() {
		err = r.byAddress(ctx)
	} else {
		err = r.byName(ctx)
	}
	if err != nil {
		return course{}, err
	}
	source := inet.PairOf(r.sources...)[inet.FamilyOf(r.to.Address)]
	if !source.IsValid() {
		return course{}, fmt.Errorf("%s has %v, and cannot send to %s", q.from.Title(), pod.Addresses(), r.to.Address)
	}
	r.from, r.fromNode = pod.Party(source), pod.Spec.HostNetwork
	if source == r.to.Address && !r.fromNode {
		return course{}, errors.New("what a pod sends to its own address never leaves it")
	}
	names.Add(r.from)
	r.likely = slices.Insert(r.likely, 0, r.to.Node)
	return r.course, nil
}

func getPod(ctx context.Context, api *kube.Client, name whois.Party) (pod whois.Pod, _ error) {
	if err := api.Get(ctx, kube.Path(name.Namespace, "pods", name.Name), &pod); err != nil {
		return pod, fmt.Errorf("in the namespace %s: %w", name.Namespace, err)
	}
	if len(pod.Addresses()) == 0 {
		return pod, fmt.Errorf("the pod %s/%s is %s, and has no address", name.Namespace, name.Name, pod.Status.Phase)
	}
	return pod, nil
}

// common returns the address in the first of the pod's families that has one.
func (r *resolver) common(who string, addrs []netip.Addr) (netip.Addr, error) {
	for _, source := range r.sources {
		if a := inet.PairOf(addrs...)[inet.FamilyOf(source)]; a.IsValid() {
			return a, nil
		}
	}
	return netip.Addr{}, fmt.Errorf("%s has %v, and the pod has no address of such a family to send from", who, addrs)
}

// byName takes a Service before a pod, as DNS would.
func (r *resolver) byName(ctx context.Context) error {
	name := r.q.to
	if name.Kind != whois.IsPod {
		var service whois.Service
		err := r.api.Get(ctx, kube.Path(name.Namespace, "services", name.Name), &service)
		if err == nil {
			return r.byService(ctx, service)
		}
		if name.Kind == whois.IsService || kube.Code(err) != http.StatusNotFound {
			return fmt.Errorf("in the namespace %s: %w", name.Namespace, err)
		}
	}
	pod, err := getPod(ctx, r.api, name)
	if name.Kind == "" && kube.Code(err) == http.StatusNotFound {
		return fmt.Errorf("the namespace %s has no Service or pod %s; give one of another namespace as NAMESPACE/NAME, "+
			"and an outside host by its address", name.Namespace, name.Name)
	}
	if err != nil {
		return err
	}
	a, err := r.common(pod.Party(netip.Addr{}).Title(), pod.Addresses())
	if err != nil {
		return err
	}
	r.to = pod.Party(a)
	if r.names.Add(r.to); pod.Spec.HostNetwork {
		r.names.Add(whois.Party{Address: a, Kind: whois.IsNode, Name: r.to.Node, Node: r.to.Node})
	}
	var ports []whois.Port
	for _, c := range pod.Spec.Containers {
		ports = append(ports, c.Ports...)
	}
	return r.setPort(ports)
}

// setPort looks a name up among a pod's ports.
func (r *resolver) setPort(named []whois.Port) error {
	r.protocol, r.port = r.q.protocol, r.q.port
	if r.q.portName != "" {
		p, found := r.q.pick(named)
		if !found {
			return fmt.Errorf("%s has no port named %q; give its number", cmp.Or(r.to.Title(), r.to.Address.String()), r.q.portName)
		}
		r.protocol, r.port = trace.Protocol(strings.ToLower(p.Protocol)), p.ContainerPort
	}
	r.protocol = cmp.Or(r.protocol, map[bool]trace.Protocol{true: trace.ICMP, false: trace.TCP}[r.port == 0])
	return nil
}

func (r *resolver) byAddress(ctx context.Context) error {
	a := r.q.to.Address
	if err := cmp.Or(r.names.LoadServices(ctx), lookUp(ctx, r.names, a)); err != nil {
		return err
	}
	r.to = r.names.At(a)
	if err := r.setPort(nil); err != nil {
		return err
	}
	service, port := r.names.ServiceAt(netip.AddrPortFrom(a, r.port), string(r.protocol))
	switch {
	case service != nil:
		_, err := r.addEndpoints(ctx, *service, port, inet.FamilyOf(a))
		return err
	case r.to.Kind == whois.IsService:
		return fmt.Errorf("%s is the address of %s, which does not serve that port; give one of its ports, or its name", a, r.to.Title())
	}
	return nil
}

// lookUp has the directory learn who has an address.
func lookUp(ctx context.Context, names *whois.Directory, a netip.Addr) error {
	if p := names.At(a); p.Node != "" && p.Kind != "" || p.Kind == whois.IsService {
		return nil
	}
	if err := names.LoadNodes(ctx); err != nil {
		return err
	}
	if p := names.At(a); p.Kind == "" && p.Node != "" {
		_, err := names.LoadPods(ctx, "spec.nodeName="+p.Node)
		return err
	}
	return nil
}

func (r *resolver) byService(ctx context.Context, s whois.Service) error {
	title := s.Party(netip.Addr{}).Title()
	if s.Spec.ExternalName != "" {
		return fmt.Errorf("%s is only a name for %s; give that host's address", title, s.Spec.ExternalName)
	}
	port, found := r.q.pick(s.Spec.Ports)
	if !found {
		var have []string
		for _, p := range s.Spec.Ports {
			have = append(have, strings.TrimSpace(fmt.Sprintf("%d/%s %s", p.Port, strings.ToLower(p.Protocol), p.Name)))
		}
		return fmt.Errorf("%s serves only these ports, of which TCP and UDP can be traced: %s", title, cmp.Or(strings.Join(have, ", "), "none"))
	}
	r.protocol, r.port = trace.Protocol(strings.ToLower(port.Protocol)), port.Port
	addrs := whois.Addresses(s.Spec.ClusterIPs...)
	if len(addrs) == 0 {
		return r.byHeadless(ctx, s, port)
	}
	a, err := r.common(title, addrs)
	if err != nil {
		return err
	}
	r.to = s.Party(a)
	r.names.Add(r.to)
	_, err = r.addEndpoints(ctx, s, port, inet.FamilyOf(a))
	return err
}

// byHeadless goes to the first endpoint, as a client would that has asked DNS.
func (r *resolver) byHeadless(ctx context.Context, s whois.Service, port whois.Port) error {
	for _, source := range r.sources {
		ready, err := r.addEndpoints(ctx, s, port, inet.FamilyOf(source))
		if err != nil {
			return err
		}
		if len(ready) > 0 {
			r.to, r.port, r.service, r.likely = r.names.At(ready[0].Addr()), ready[0].Port(), nil, nil
			return nil
		}
	}
	return fmt.Errorf("the headless %s has no ready endpoint, and so no address", s.Party(netip.Addr{}).Title())
}

type endpointSlice struct {
	Ports     []whois.Port
	Endpoints []struct {
		Addresses  []string
		NodeName   string
		Conditions struct{ Ready *bool }
		TargetRef  struct{ Kind, Namespace, Name string }
	}
}

// addEndpoints returns the ready ones of a Service's port, and expects the packet on their nodes.
func (r *resolver) addEndpoints(ctx context.Context, s whois.Service, port whois.Port, f inet.Family) (ready []netip.AddrPort, _ error) {
	path := "/apis/discovery.k8s.io/v1/namespaces/" + url.PathEscape(s.Metadata.Namespace) + "/endpointslices"
	list, err := kube.List[endpointSlice](ctx, r.api, path, kube.Labelled("kubernetes.io/service-name="+s.Metadata.Name))
	if err != nil {
		return nil, fmt.Errorf("listing the Service's endpoints: %w", err)
	}
	for _, slice := range list {
		i := slices.IndexFunc(slice.Ports, func(p whois.Port) bool { return p.Name == port.Name })
		for _, e := range slice.Endpoints {
			a := inet.PairOf(whois.Addresses(e.Addresses...)...)[f]
			if i < 0 || !a.IsValid() || e.Conditions.Ready != nil && !*e.Conditions.Ready {
				continue
			}
			ready, r.likely = append(ready, netip.AddrPortFrom(a, slice.Ports[i].Port)), append(r.likely, e.NodeName)
			if e.TargetRef.Kind == "Pod" {
				r.names.Add(whois.Party{Address: a, Kind: whois.IsPod, Namespace: e.TargetRef.Namespace, Name: e.TargetRef.Name, Node: e.NodeName})
			}
		}
	}
	r.service = &trace.Service{Namespace: s.Metadata.Namespace, Name: s.Metadata.Name, Ready: len(ready)}
	return ready, nil
}
