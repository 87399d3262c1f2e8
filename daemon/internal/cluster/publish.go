package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
)

const (
	networkUnavailable = "NetworkUnavailable"
	// ReasonUp marks the NetworkUnavailable condition as ours.
	ReasonUp = "K3snetIsUp"
)

// Patch is a change to this node's Node object.
type Patch struct {
	node        *plan.Node
	annotations map[string]*string
	condition   kube.Object
}

// Publish returns the patch that makes self carry offer and, if available is
// set, say that its network is up. It returns nil if self already does.
func Publish(self *plan.Node, offer *plan.Offer, prefix string, available bool) *Patch {
	p := &Patch{node: self, annotations: annotationChanges(self, offerAnnotations(offer, prefix), prefix)}
	// flannel reads a dual-stack peer again only if both families' text
	// changed in one update, so the other family gets a harmless difference.
	changed := func(f inet.Family) bool {
		return p.annotations[prefix+flannel.PublicIPKeys[f]] != nil || p.annotations[prefix+flannel.BackendDataKeys[f]] != nil
	}
	for _, f := range inet.Families {
		have, published := self.Own.Annotations[prefix+flannel.BackendDataKeys[f]]
		onlyOtherChanged := !changed(f) && changed(f.Other())
		if published && offer.Public[f].IsValid() && onlyOtherChanged {
			p.annotations[prefix+flannel.BackendDataKeys[f]] = new(toggleSpace(have))
		}
	}
	// A cloud's route controller writes the condition too, and must not be
	// fought. Where the network does the routing, it knows best.
	own := self.Own
	saysUp := own.Unavailable == "False" && own.Reason != flannel.ReadyReason
	cloudDecides := own.Reason == "NoRouteCreated" && offer.Paths[0] == plan.External
	if available && !saysUp && !cloudDecides {
		now := time.Now().UTC().Format(time.RFC3339)
		p.condition = kube.Object{
			"type": networkUnavailable, "status": "False", "reason": ReasonUp,
			"message": "k3snet is running on this node", "lastHeartbeatTime": now, "lastTransitionTime": now,
		}
	}
	return p.orNil()
}

// toggleSpace adds or removes a leading space. At the end of the text it would
// break the way flannel cuts its own MAC out after a rollback.
func toggleSpace(text string) string {
	if text != "" && text[0] == ' ' {
		return text[1:]
	}
	return " " + text
}

// Withdraw returns the patch that removes all that the daemon wrote on self,
// or nil if there is nothing. flannel's annotations go only if they are ours.
func Withdraw(self *plan.Node, prefix string) *Patch {
	p := &Patch{node: self, annotations: map[string]*string{}}
	if _, ours := self.Own.Annotations[NodeAnnotation]; ours {
		p.annotations = annotationChanges(self, nil, prefix)
	}
	for _, key := range []string{TakeoverKey, GroupsKey} {
		if _, ok := self.Own.Annotations[key]; ok {
			p.annotations[key] = nil
		}
	}
	if self.Own.Reason == ReasonUp {
		p.condition = kube.Object{"type": networkUnavailable, "$patch": "delete"}
	}
	return p.orNil()
}

// Annotate returns the patch that gives these values to self's annotations under
// k3snet.io/, or nil if it has them already. An empty value removes one.
func Annotate(self *plan.Node, values map[string]string) *Patch {
	p := &Patch{node: self, annotations: map[string]*string{}}
	for key, value := range values {
		have, has := self.Own.Annotations[key]
		switch {
		case value == "" && has:
			p.annotations[key] = nil
		case value != have:
			p.annotations[key] = &value
		}
	}
	return p.orNil()
}

func annotationChanges(self *plan.Node, want map[string]string, prefix string) map[string]*string {
	changes := map[string]*string{}
	for _, key := range AnnotationKeys(prefix) {
		have, has := self.Own.Annotations[key]
		value, wanted := want[key]
		isData := key == prefix+flannel.BackendDataKeys[inet.IPv4] || key == prefix+flannel.BackendDataKeys[inet.IPv6]
		spaced := isData && have == toggleSpace(value)
		switch {
		case wanted && (!has || have != value && !spaced):
			changes[key] = &value
		case has && !wanted:
			changes[key] = nil
		}
	}
	return changes
}

func (p *Patch) orNil() *Patch {
	if len(p.annotations) == 0 && p.condition == nil {
		return nil
	}
	return p
}

// Describe lists what the patch touches, in a fixed order.
func (p *Patch) Describe() []string {
	var out []string
	for key := range p.annotations {
		out = append(out, fmt.Sprintf("annotation %s of Node %s", key, p.node.Name))
	}
	if p.condition != nil {
		out = append(out, fmt.Sprintf("condition %s of Node %s", networkUnavailable, p.node.Name))
	}
	slices.Sort(out)
	return out
}

// Send applies the patch in one request, since flannel peers miss keys that
// arrive one by one.
func (p *Patch) Send(ctx context.Context, client *kube.Client) error {
	// The UID keeps the patch off a Node that was made again meanwhile.
	metadata := kube.Object{"uid": p.node.UID}
	if len(p.annotations) > 0 {
		metadata["annotations"] = p.annotations
	}
	body := kube.Object{"metadata": metadata}
	if p.condition != nil {
		body["status"] = kube.Object{"conditions": []kube.Object{p.condition}}
	}
	return client.Patch(ctx, kube.NodePath(p.node.Name)+"/status", kube.StrategicPatch, body, nil)
}

// The types of Event.
const (
	Normal  = "Normal"
	Warning = "Warning"
)

// Record records an Event on the named Node.
func Record(ctx context.Context, client *kube.Client, node, eventType, reason, message string) error {
	now := time.Now().UTC().Format(time.RFC3339)
	return client.Create(ctx, kube.Path("default", "events"), kube.Object{
		"metadata": kube.Object{"generateName": "k3snet."},
		// The kubelet gives the name as the UID too, and kubectl looks for that.
		"involvedObject": kube.Object{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
		"type":           eventType,
		"reason":         reason,
		"message":        fmt.Sprintf("%.1000s", message),
		"source":         kube.Object{"component": "k3snet", "host": node},
		"count":          1,
		"firstTimestamp": now,
		"lastTimestamp":  now,
	}, nil)
}
