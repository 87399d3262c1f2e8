package membership

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/pkg/config"
)

// After a patch, the next waits this long: for the watch to bring the result,
// and to bound a fight with whoever else writes the annotations.
const (
	afterOffer   = 500 * time.Millisecond
	afterAnswer  = 200 * time.Millisecond
	afterFailure = 2 * time.Second
)

// pacer spaces a part's patches.
type pacer struct {
	next time.Time
}

// send reports whether it was time to. Either way o asks for another look.
func (p *pacer) send(ctx context.Context, client *kube.Client, patch *cluster.Patch, pause time.Duration, o *loop.Outcome) (bool, error) {
	o.Again = time.Until(p.next)
	if o.Again > 0 {
		return false, nil
	}
	err := patch.Send(ctx, client)
	if err != nil {
		pause = afterFailure
	}
	p.next, o.Again = time.Now().Add(pause), pause
	return true, err
}

// Publisher keeps the network's offer on the Node.
type Publisher struct {
	Config *config.Config
	// Client is nil if there is no Node to write to.
	Client *kube.Client

	pacer pacer
	// accepted is the offer in the last patch, unless that failed.
	accepted *plan.Offer
}

// Apply holds up its step until the watch shows the offer on the Node.
func (pub *Publisher) Apply(ctx context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	if pub.Client == nil {
		return o
	}
	if !p.Gate.Publish {
		if everPatched := !pub.pacer.next.IsZero(); everPatched && p.Network == nil {
			o.Found(status.Published, nil, loop.Degraded, "") // nothing is to be published any more
		}
		o.Waiting = true
		return o
	}
	offer := p.Network.Offer
	patch := cluster.Publish(p.Self, &offer, pub.Config.AnnotationPrefix, pub.Config.SetNetworkUnavailable)
	if patch == nil {
		o.Found(status.Published, nil, loop.Degraded, "")
		return o
	}
	o.Waiting = true
	sent, err := pub.pacer.send(ctx, pub.Client, patch, afterOffer, &o)
	switch {
	case !sent:
	case err == nil:
		// Perhaps a second host has this node's name.
		o.RepairedIf(p.Gate.Published && reflect.DeepEqual(pub.accepted, &offer), "annotation")
		pub.accepted = &offer
	default:
		pub.accepted = nil
		advice := "Peers do not learn this node's present address until the API server answers"
		if kube.Refused(err) {
			advice = rbacAdvice
		}
		o.Found(status.Published, fmt.Errorf("writing this node's annotations: %w", err), loop.UnreadyIf(!p.Gate.Published || kube.Refused(err)), advice)
	}
	return o
}

// Owned lists all that the daemon has written on the Node.
func (pub *Publisher) Owned(ctx context.Context) (items []kernel.Item, _ error) {
	if pub.Client == nil {
		return nil, nil
	}
	name, err := cluster.OwnName(ctx, pub.Client, pub.Config.Node)
	if err != nil {
		return nil, err
	}
	stay := func(err error) error { return fmt.Errorf("the Node's annotations stay: %w", err) }
	view, err := cluster.Load(ctx, pub.Client, pub.Config, name)
	if err != nil {
		return nil, stay(err)
	}
	self := view.Node(name)
	if self == nil {
		return nil, nil
	}
	patch := cluster.Withdraw(self, pub.Config.AnnotationPrefix)
	if patch == nil {
		return nil, nil
	}
	// One patch removes them all.
	withdraw := sync.OnceValue(func() error {
		if err := patch.Send(ctx, pub.Client); err != nil {
			return stay(err)
		}
		return nil
	})
	for _, what := range patch.Describe() {
		items = append(items, kernel.Item{Name: what, Remove: withdraw})
	}
	return items, nil
}

// Answerer keeps the takeover's answer on the Node. Publisher lists it as owned.
type Answerer struct {
	loop.OwnsNothing
	// Client is nil if there is no Node to write to.
	Client *kube.Client
	pacer  pacer
}

// Apply holds nothing up: the takeover goes on whether or not anyone hears of it.
func (a *Answerer) Apply(ctx context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	answer := p.Ownership.Answer
	if a.Client == nil || p.Self == nil || answer == nil {
		return o
	}
	values := map[string]string{cluster.TakeoverKey: answer.Text}
	if answer.Withdrawn {
		values[cluster.NodeAnnotation], values[cluster.GroupsKey] = "", ""
	}
	if patch := cluster.Annotate(p.Self, values); patch != nil {
		if _, err := a.pacer.send(ctx, a.Client, patch, afterAnswer, &o); err != nil && ctx.Err() == nil {
			slog.Warn("cannot write the annotation "+cluster.TakeoverKey, "error", err)
		}
	}
	return o
}
