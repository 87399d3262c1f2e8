package source

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Pod asks the API for a Pod. The error is ErrNotFound, ErrHostNetwork or ErrFinished if policies see none of that name.
func (s *Source) Pod(ctx context.Context, namespace, name string) (*spec.LocalPod, error) {
	o, err := s.getPod(ctx, namespace, name)
	if err != nil {
		return nil, fmt.Errorf("%q: %w", namespace+"/"+name, err)
	}
	return s.identities.localPod(o), nil
}

func (s *Source) getPod(ctx context.Context, namespace, name string) (object, error) {
	// With an empty part, the path would be that of something else.
	if namespace == "" || name == "" {
		return object{}, ErrNotFound
	}
	m, err := watch.Get(ctx, s.client, kube.Path(namespace, "pods", name))
	if kube.Code(err) == http.StatusNotFound {
		return object{}, ErrNotFound
	}
	if err != nil {
		return object{}, err
	}
	o, err := split(m)
	if err != nil {
		return o, err
	}
	return o, o.unseen()
}

// PodAt asks the API for the newest Pod that has an address, and returns nil if there is none.
// The server has to search all Pods, so this is for a person's question and not for each packet.
func (s *Source) PodAt(ctx context.Context, addr netip.Addr) (*spec.LocalPod, error) {
	addr = addr.Unmap().WithZone("")
	pod, err := s.search(ctx, pods("", "status.podIP="+addr.String()), addr)
	if pod != nil || err != nil {
		return pod, err
	}
	// The server selects by a Pod's first address only. A second one leads to its Node, by the podCIDR.
	if second, err := s.inSecondFamily(ctx, addr); !second || err != nil {
		return nil, err
	}
	node, err := s.nodeOf(ctx, addr)
	if node == "" || err != nil {
		return nil, err
	}
	return s.search(ctx, podsOn(node), addr)
}

func (s *Source) search(ctx context.Context, r watch.Resource, addr netip.Addr) (newest *spec.LocalPod, err error) {
	_, err = watch.List(ctx, s.client, r, watch.AnyVersion, func(m watch.Message) error {
		e, err := s.identities.decodeLocal(m)
		if pod := e.value; pod != nil && slices.Contains(pod.Addrs, addr) && (newest == nil || pod.Created > newest.Created) {
			newest = pod
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return newest, nil
}

// inSecondFamily reports whether any of a few Pods has another family than addr's first. That spares most misses a list of Nodes.
func (s *Source) inSecondFamily(ctx context.Context, addr netip.Addr) (bool, error) {
	var some struct{ Items []kube.Pod }
	r := pods("", hasAddress)
	err := s.client.Get(ctx, r.Path+"?"+url.Values{"fieldSelector": {r.Fields}, "limit": {"20"}}.Encode(), &some)
	return slices.ContainsFunc(some.Items, func(p kube.Pod) bool {
		return len(p.Status.PodIPs) > 0 && p.Status.PodIPs[0].IP.Is4() != addr.Is4()
	}), err
}

func (s *Source) nodeOf(ctx context.Context, addr netip.Addr) (node string, err error) {
	_, err = watch.List(ctx, s.client, watch.Resource{Kind: "Nodes", Path: kube.NodesPath}, watch.AnyVersion, func(m watch.Message) error {
		o, err := split(m)
		for num, value := range o.spec.Fields() {
			if num != nodePodCIDRs {
				continue
			}
			if p, err := netip.ParsePrefix(string(value)); err == nil && p.Contains(addr) {
				node = o.name()
			}
		}
		return err
	})
	return node, err
}
