package source

import (
	"errors"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// The protobuf fields that we use. Their numbers in k8s.io/api never change.
const (
	mapKey, mapValue = 1, 2
	timeSeconds      = 1

	podContainers, podNode, podHostNetwork, podInitContainers = 2, 10, 11, 20
	containerPorts, containerRestartPolicy                    = 6, 24
	portName, portNumber, portProtocol                        = 1, 3, 4
	podPhase, podIPs, podIPText                               = 1, 12, 1

	nodePodCIDRs, nodeAddresses = 7, 5
	addressType, addressText    = 1, 2
)

// mirrorAnnotation holds the UID of the static pod that a Pod stands for.
const mirrorAnnotation = "kubernetes.io/config.mirror"

// The reasons for which a Pod is none that policies can see.
var (
	ErrNotFound    = errors.New("there is no such Pod")
	ErrHostNetwork = errors.New("the Pod uses the host's network")
	ErrFinished    = errors.New("the Pod has finished")
)

// object is the three parts of an encoded one.
type object struct{ meta, spec, status watch.Message }

func split(m watch.Message) (object, error) {
	o := object{m.Field(watch.ObjectMetadata), m.Field(watch.ObjectSpec), m.Field(watch.ObjectStatus)}
	if !m.Valid() || o.meta == nil {
		return o, watch.ErrMalformed
	}
	return o, nil
}

func (o object) name() string { return string(o.meta.Field(watch.MetaName)) }

func (o object) labels() spec.Labels {
	labels := spec.Labels{}
	for num, value := range o.meta.Fields() {
		if num == watch.MetaLabels {
			labels[string(value.Field(mapKey))] = string(value.Field(mapValue))
		}
	}
	return labels
}

// appendAddr adds an address, unless it is there or is none.
func appendAddr(addrs []netip.Addr, text watch.Message) []netip.Addr {
	a, err := netip.ParseAddr(string(text))
	if a = a.Unmap().WithZone(""); err != nil || slices.Contains(addrs, a) {
		return addrs
	}
	return append(addrs, a)
}

func decodeNamespace(m watch.Message) (entry[spec.Labels], error) {
	o, err := split(m)
	return entry[spec.Labels]{key: key{name: o.name()}, value: o.labels()}, err
}

func decodeNode(m watch.Message) (entry[spec.Node], error) {
	o, err := split(m)
	node := spec.Node{Labels: o.labels()}
	for num, value := range o.status.Fields() {
		if num != nodeAddresses {
			continue
		}
		if kind := string(value.Field(addressType)); kind == "InternalIP" || kind == "ExternalIP" {
			node.Addrs = appendAddr(node.Addrs, value.Field(addressText))
		}
	}
	return entry[spec.Node]{key: key{name: o.name()}, value: node}, err
}

// unseen returns why policies cannot see a Pod, or nil.
func (o object) unseen() error {
	if o.spec.Varint(podHostNetwork) != 0 {
		return ErrHostNetwork
	}
	if phase := string(o.status.Field(podPhase)); phase == "Succeeded" || phase == "Failed" {
		return ErrFinished
	}
	return nil
}

func (ids *identities) pod(o object) spec.Pod {
	pod := spec.Pod{Identity: ids.of(o), Name: o.name(), Created: o.meta.Field(watch.MetaCreated).Varint(timeSeconds)}
	for num, value := range o.status.Fields() {
		if num == podIPs {
			pod.Addrs = appendAddr(pod.Addrs, value.Field(podIPText))
		}
	}
	return pod
}

func (ids *identities) localPod(o object) *spec.LocalPod {
	pod := &spec.LocalPod{Pod: ids.pod(o), UID: string(o.meta.Field(watch.MetaUID)), Node: string(o.spec.Field(podNode))}
	for num, value := range o.meta.Fields() {
		if num == watch.MetaAnnotations && string(value.Field(mapKey)) == mirrorAnnotation {
			pod.UID = string(value.Field(mapValue))
		}
	}
	return pod
}

func ignored[V any](o object) entry[V] {
	return entry[V]{key: key{string(o.meta.Field(watch.MetaNamespace)), o.name()}, ignored: true}
}

func (ids *identities) decodePeer(m watch.Message) (entry[*spec.Pod], error) {
	o, err := split(m)
	if err == nil && o.unseen() == nil {
		if pod := ids.pod(o); len(pod.Addrs) > 0 {
			return entry[*spec.Pod]{key: key{pod.Namespace, pod.Name}, value: &pod}, nil
		}
	}
	return ignored[*spec.Pod](o), err
}

func (ids *identities) decodeLocal(m watch.Message) (entry[*spec.LocalPod], error) {
	o, err := split(m)
	if err != nil || o.unseen() != nil {
		return ignored[*spec.LocalPod](o), err
	}
	pod := ids.localPod(o)
	return entry[*spec.LocalPod]{key: key{pod.Namespace, pod.Name}, value: pod}, nil
}
