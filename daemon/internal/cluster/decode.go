package cluster

import (
	"bytes"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/kube/watch"
	"k3snet.io/k3snet/daemon/internal/plan"
)

// A Node is mostly its list of images, and is sent again on every status
// update. Walking its protobuf form and stepping over what we do not use costs
// a small part of decoding it. Field numbers in k8s.io/api never change.
const (
	specPodCIDR, specPodCIDRs         = 1, 7
	statusConditions, statusAddresses = 4, 5
	conditionStatus, conditionReason  = 2, 5
)

// maxAddresses bounds how many addresses of each type a Node contributes.
const maxAddresses = 32

// rawNode holds the parts of an encoded Node that we use. It points into the
// encoding and is reused, so an update that changes none allocates nothing.
type rawNode struct {
	name, uid, created, podCIDR, condition   watch.Message
	deleting                                 bool
	labels, annotations, podCIDRs, addresses []watch.Message
}

type decoder struct {
	self   string
	prefix string
	raw    rawNode
	hash   maphash.Hash
	// keys has the usual annotations' names and annotations is reused, so that no Node makes its own. Such
	// garbage has the size of what a Node keeps and lies between it, so its pages could never be given back.
	keys        []string
	annotations map[string]string
}

// scan picks the used parts out of an encoded Node and returns their digest.
func (d *decoder) scan(node watch.Message) (uint64, error) {
	r := &d.raw
	*r = rawNode{labels: r.labels[:0], annotations: r.annotations[:0], podCIDRs: r.podCIDRs[:0], addresses: r.addresses[:0]}
	if !node.Valid() {
		return 0, watch.ErrMalformed
	}
	d.hash.Reset()
	keep := func(m watch.Message) watch.Message {
		_, _ = d.hash.Write(m)
		_ = d.hash.WriteByte(0)
		return m
	}
	for num, value := range node.Field(watch.ObjectMetadata).Fields() {
		switch num {
		case watch.MetaName:
			r.name = value
		case watch.MetaUID:
			r.uid = keep(value)
		case watch.MetaCreated:
			r.created = value
		case watch.MetaDeleted:
			r.deleting = keep(value) != nil
		case watch.MetaLabels:
			if string(r.name) == d.self && bytes.HasPrefix(value.Field(1), []byte(ourPrefix)) {
				r.labels = append(r.labels, keep(value))
			}
		case watch.MetaAnnotations:
			if key := value.Field(1); bytes.HasPrefix(key, []byte(ourPrefix)) || bytes.HasPrefix(key, []byte(d.prefix)) {
				r.annotations = append(r.annotations, keep(value))
			}
		}
	}
	for num, value := range node.Field(watch.ObjectSpec).Fields() {
		switch num {
		case specPodCIDR:
			r.podCIDR = keep(value)
		case specPodCIDRs:
			r.podCIDRs = append(r.podCIDRs, keep(value))
		}
	}
	for num, value := range node.Field(watch.ObjectStatus).Fields() {
		switch {
		case num == statusAddresses:
			r.addresses = append(r.addresses, keep(value))
		case num == statusConditions && string(r.name) == d.self && string(value.Field(1)) == networkUnavailable:
			r.condition = value
			keep(value.Field(conditionStatus))
			keep(value.Field(conditionReason))
		}
	}
	return d.hash.Sum64(), nil
}

// build turns the last scan into a Node.
func (d *decoder) build(digest uint64) *plan.Node {
	r := &d.raw
	n := &plan.Node{Name: string(r.name), UID: string(r.uid), Created: r.created.Varint(1), Deleting: r.deleting, Digest: digest}
	if len(r.podCIDRs) == 0 && len(r.podCIDR) > 0 {
		r.podCIDRs = append(r.podCIDRs, r.podCIDR)
	}
	for _, text := range r.podCIDRs {
		if p, err := netip.ParsePrefix(string(text)); err == nil {
			n.PodCIDRs = append(n.PodCIDRs, p.Masked())
		} else {
			n.Junk = "spec.podCIDRs: " + err.Error()
		}
	}
	for _, entry := range r.addresses {
		list := &n.Internal
		switch string(entry.Field(1)) {
		case "InternalIP":
		case "ExternalIP":
			list = &n.External
		default:
			continue
		}
		a, err := netip.ParseAddr(string(entry.Field(2)))
		if err == nil && usable(a) && len(*list) < maxAddresses && !slices.Contains(*list, a) {
			*list = append(*list, a)
		}
	}
	if d.keys == nil {
		d.keys, d.annotations = AnnotationKeys(d.prefix), map[string]string{}
	}
	annotations := d.fill(d.annotations, r.annotations)
	offer, err := parseOffer(annotations, d.prefix)
	if err != nil {
		n.Junk = err.Error()
	}
	n.Offer, n.Groups = offer, parseGroups(annotations[GroupsKey])
	if n.Name == d.self {
		n.Own = &plan.Own{
			Annotations: maps.Clone(annotations),
			Labels:      d.fill(map[string]string{}, r.labels),
			Unavailable: string(r.condition.Field(conditionStatus)),
			Reason:      string(r.condition.Field(conditionReason)),
		}
		readOperator(n.Own, d.prefix)
	}
	return n
}

// fill leaves just the entries in m.
func (d *decoder) fill(m map[string]string, entries []watch.Message) map[string]string {
	clear(m)
	for _, e := range entries {
		value := e.Field(2)
		// One byte past the limit is enough to refuse it.
		m[d.key(e.Field(1))] = string(value[:min(len(value), maxAnnotation+1)])
	}
	return m
}

func (d *decoder) key(name watch.Message) string {
	for _, key := range d.keys {
		if key == string(name) {
			return key
		}
	}
	return string(name)
}
