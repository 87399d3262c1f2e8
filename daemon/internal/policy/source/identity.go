package source

import (
	"cmp"
	"encoding/binary"
	"runtime"
	"slices"
	"sync"
	"weak"

	"google.golang.org/protobuf/encoding/protowire"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

var protocols = map[string]spec.Protocol{"TCP": spec.TCP, "UDP": spec.UDP, "SCTP": spec.SCTP}

// identities gives pods that are alike one Identity, for as long as anyone holds it.
type identities struct {
	mu    sync.Mutex
	known map[string]weak.Pointer[spec.Identity]
	// text is where the keys of known are put together.
	text []byte
}

func (ids *identities) of(pod object) *spec.Identity {
	namespace, ports := pod.meta.Field(watch.MetaNamespace), namedPorts(pod.spec)
	ids.mu.Lock()
	defer ids.mu.Unlock()
	text := protowire.AppendBytes(ids.text[:0], namespace)
	text = protowire.AppendVarint(text, uint64(len(ports)))
	for _, p := range ports {
		text = binary.BigEndian.AppendUint16(append(protowire.AppendString(text, p.Name), byte(p.Protocol)), p.Number)
	}
	// The server encodes a map in the order of its keys.
	for num, value := range pod.meta.Fields() {
		if num == watch.MetaLabels {
			text = protowire.AppendBytes(text, value)
		}
	}
	ids.text = text
	if id := ids.known[string(text)].Value(); id != nil {
		return id
	}
	if ids.known == nil {
		ids.known = map[string]weak.Pointer[spec.Identity]{}
	}
	id, k := &spec.Identity{Namespace: string(namespace), Labels: pod.labels(), Ports: ports}, string(text)
	ids.known[k] = weak.Make(id)
	runtime.AddCleanup(id, ids.forget, k)
	return id
}

func (ids *identities) forget(k string) {
	ids.mu.Lock()
	defer ids.mu.Unlock()
	// Another may have taken its place.
	if ids.known[k].Value() == nil {
		delete(ids.known, k)
	}
}

func namedPorts(podSpec watch.Message) (ports []spec.NamedPort) {
	for num, container := range podSpec.Fields() {
		sidecar := num == podInitContainers && string(container.Field(containerRestartPolicy)) == "Always"
		if num != podContainers && !sidecar {
			continue
		}
		for num, port := range container.Fields() {
			if num != containerPorts {
				continue
			}
			name, protocol := port.Field(portName), protocols[string(port.Field(portProtocol))]
			if len(name) > 0 && protocol != 0 {
				ports = append(ports, spec.NamedPort{Name: string(name), Protocol: protocol, Number: uint16(port.Varint(portNumber))})
			}
		}
	}
	slices.SortFunc(ports, func(a, b spec.NamedPort) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Number, b.Number))
	})
	return slices.Compact(ports)
}
