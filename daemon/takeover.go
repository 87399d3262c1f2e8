package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/takeover"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
	"k3snet.io/k3snet/pkg/podnet"
)

const (
	// handoverPoll is for flanneld's start and the probes' first answers.
	handoverPoll = 200 * time.Millisecond
	// lastADD is how long a runtime may go on using a conflist that is gone.
	lastADD = time.Second
)

// handover is the loop's part in changing hands with flannel. It only saves
// work: a new daemon finds all of it again on the node and its Node.
type handover struct {
	self *plan.Node
	// request is the label's, which the answer follows.
	request  takeover.Request
	badLabel error
	stage    takeover.Stage
	detail   string

	// admitted is set while the node is ours to change, and held while it is
	// known to be flannel's.
	admitted, held bool
	// inForce is set if the runtime calls our plugin, held or not.
	inForce bool
	// adopted is set if a VXLAN device of flannel's was ours on admission.
	adopted bool
	// cleared is set once flannel's state is gone.
	cleared bool
	// released is set during a rollback, and retired once our conflist is gone.
	released   bool
	retired    time.Time
	handedBack bool

	polling, sending atomic.Bool
}

func (d *daemon) flannelNode() takeover.Node {
	return takeover.Node{Config: d.cfg, Links: d.links, Conn: d.conn}
}

// taking reports whether the operator has said that flannel is stopped.
func (d *daemon) taking() bool {
	h := &d.handover
	return h.request == takeover.Take || d.cfg.Node.Takeover && !h.handedBack && h.badLabel == nil
}

// readRequest follows the label, and reports whether it asks for a rollback.
func (d *daemon) readRequest() bool {
	h := &d.handover
	if self := d.store.View().Node(d.name); self != nil && self != h.self {
		request, err := takeover.Requested(self.Own.Labels)
		if request != h.request {
			h.stage, h.detail, h.cleared, h.released, h.retired = "", "", false, false, time.Time{}
		}
		// The work of an earlier daemon need not be verified again.
		if last := takeover.Answered(self.Own.Annotations); h.self == nil && last == (takeover.Answer{Request: takeover.Take, Stage: takeover.Done}) && request == takeover.Take {
			h.stage = takeover.Done
		}
		h.self, h.request, h.badLabel = self, request, err
	}
	return h.request == takeover.Rollback
}

// admit is the gate: until it has returned true, nothing is written to the
// kernel, to files or to the Node's other annotations.
func (d *daemon) admit(in plan.Input) bool {
	h, node := &d.handover, d.flannelNode()
	if h.admitted {
		return true
	}
	found, err := node.Find(in.Self)
	if err != nil {
		return d.step(replan, status.Takeover, fmt.Errorf("looking for flannel's state: %w", err), unready, "")
	}
	signs := found.Signs
	h.inForce = found.InForce
	switch {
	case found.Flannels:
		p, err := d.trialPlan(in)
		if err == nil {
			err = errors.Join(node.Mismatch(in.Self, &p.Offer), node.PodMismatch(p.PodCIDRs))
		}
		if !d.mayTake("found: "+strings.Join(signs, ", "), err) || !d.step(replan, status.Takeover, node.Adopt(in.Self), unready, "") {
			return false
		}
		slog.Info("taking over from flannel", "found", signs)
	case !found.Served && !d.taking() && slices.ContainsFunc(in.Nodes, func(n *plan.Node) bool { return n.Offer != nil && n.Offer.Flannel }):
		// A plan that cannot be made is reported in the ordinary way.
		if p, err := d.trialPlan(in); err == nil {
			if err := takeover.Stranded(in.Self, in.Nodes, &p.Offer); err != nil {
				return d.mayTake("so are all the others", err)
			}
		}
	}
	if h.adopted, err = node.Adopted(); err != nil {
		return d.step(replan, status.Takeover, err, unready, "")
	}
	h.cleared = len(signs) == 0 && (h.stage == takeover.Done || h.request != takeover.Take)
	h.admitted, h.held = true, false
	d.ready.Store(false)
	d.conditions.Clear(status.Takeover)
	return true
}

// trialPlan is the plan without its WireGuard key, which would be written.
func (d *daemon) trialPlan(in plan.Input) (p *plan.Plan, err error) {
	if in.Uplink, err = plan.SelectUplink(d.host, d.cfg.Node, in.Self, ""); err != nil {
		return nil, err
	}
	return plan.Make(in)
}

// mayTake holds a node that is flannel's, and says why, unless there is
// permission and no mismatch.
func (d *daemon) mayTake(evidence string, err error) bool {
	h := &d.handover
	h.held = true
	switch {
	case err != nil:
		h.stage, h.detail = takeover.Refused, strings.ReplaceAll(err.Error(), "\n", "; ")
	case d.taking():
		h.stage, h.detail = takeover.Working, "adopting flannel's devices"
	default:
		h.stage, h.detail = takeover.Done, "" // for a check
	}
	if d.taking() {
		if err != nil {
			err = fmt.Errorf("refusing to take over from flannel: %w", err)
		}
		return d.report(status.Takeover, err, unready, "Nothing was changed")
	}
	advice := fmt.Sprintf("Run k3snet-daemon migrate; or stop flannel and then run: kubectl label node %s %s=true --overwrite", d.name, takeover.Key)
	if d.client == nil {
		advice = "Stop flannel, and start this daemon with --takeover"
	}
	found := fmt.Errorf("this node is flannel's, so k3snet waits and changes nothing (%s)", evidence)
	// While flannel's plugin starts the pods, a rollout has nothing to wait for.
	d.report(status.Takeover, errors.Join(found, err, h.badLabel), severity(h.inForce), advice)
	if !d.ready.Load() {
		d.becomeReady()
	}
	return false
}

// finishTakeover removes flannel's state once all of ours stands.
func (d *daemon) finishTakeover() {
	h := &d.handover
	if !d.taking() {
		h.stage, h.detail = takeover.Done, "" // for a check
		d.report(status.Takeover, h.badLabel, degraded, "")
		return
	}
	if h.cleared && (h.stage == takeover.Done || h.request != takeover.Take) {
		return
	}
	h.stage = takeover.Working
	blocking := func(c status.Condition) bool {
		return c.Name != status.Takeover && (c.Unready || c.Name == status.ForwardAccept)
	}
	faults := d.conditions.Faults(false)
	if i := slices.IndexFunc(faults, blocking); i >= 0 {
		h.detail = faults[i].String()
		return
	}
	if !d.ready.Load() {
		h.detail = "publishing the node"
		return
	}
	if !h.cleared {
		err := d.flannelNode().Clear(d.plan)
		if !d.step(checkFiles, status.Takeover, err, degraded, "Pod traffic goes on. The daemon keeps trying") {
			h.detail = err.Error()
			return
		}
		h.cleared = true
		d.queue.now(checkRoutes | checkPods) // flannel's routes hid ours
		slog.Info("took over from flannel")
	}
	if path, ours := nodefiles.InForce(d.cfg.CNI.ConfDir); !ours && d.cfg.Mode == config.ModeK3snet && d.cfg.CNI.ConfFile == "" {
		h.detail = "the runtime uses " + path + ", which does not call k3snet"
		return
	}
	if h.detail = d.unproven(); h.detail == "" {
		h.stage = takeover.Done
	} else {
		d.pollHandover()
	}
}

// unproven says for which family no peer has answered over the pods' path. A
// peer whose own address does not answer either proves nothing.
func (d *daemon) unproven() string {
	for _, f := range inet.Families {
		var why string
		for _, peer := range d.plan.Peers {
			i := slices.IndexFunc(peer.Hops, func(h plan.Hop) bool { return inet.FamilyOf(h.CIDR.Addr()) == f && h.Path != plan.External })
			if i < 0 {
				continue
			}
			v := d.prober.Verdict(peer.Hops[i].CIDR)
			if v.State == probe.OK || v.State == probe.MTU {
				why = ""
				break
			}
			if v.State == probe.Blocked {
				reason, _ := explainFault(d.plan, peer.Hops[i], v)
				why = fmt.Sprintf("no peer answers over %s; node %s: %s", f, peer.Node.Name, reason)
			} else if v.State == probe.Unknown && why == "" {
				why = fmt.Sprintf("waiting for a peer to answer over %s", f)
			}
		}
		if why != "" {
			return why
		}
	}
	return ""
}

func (d *daemon) pollHandover() {
	if h := &d.handover; !h.polling.Swap(true) {
		time.AfterFunc(handoverPoll, func() {
			h.polling.Store(false)
			d.queue.now(checkFiles)
		})
	}
}

// handBack stands in for a pass while the label asks for a rollback.
func (d *daemon) handBack() {
	h := &d.handover
	d.reportSource(d.store.View())
	if h.admitted || !h.handedBack {
		d.standDown()
	}
	err := d.rollBack()
	if err != nil {
		h.detail = err.Error()
		if !h.released {
			h.stage = takeover.Working
		}
		d.step(checkFiles, status.Takeover, fmt.Errorf("handing the node back to flannel: %w", err), unready, "")
		return
	}
	message, advice := "the node is flannel's again", "Remove the label "+takeover.Key
	if h.stage != takeover.Done {
		message, advice = "the node is released to flannel and follows no change of the cluster", "Start flannel on it"
		d.pollHandover()
	}
	d.report(status.Takeover, problem(message), degraded, advice)
}

// standDown stops serving the node. The kernel's state stays.
func (d *daemon) standDown() {
	h := &d.handover
	h.admitted, h.held, h.handedBack = false, true, true
	if d.plan != nil {
		idle := *d.plan
		idle.Peers = nil
		_ = d.prober.SetPlan(&idle) // its sockets are open, or cannot be
	}
	d.router.Close()
	d.plan, d.key, d.podNode, d.publisher.done, d.failed = nil, "", podnet.Node{}, false, 0
	d.shown.Store(&snapshot{name: d.name, released: true})
	d.accelerator.poke()
	for _, c := range d.conditions.Faults(false) {
		if c.Name != status.NodeList && c.Name != status.Credentials {
			d.conditions.Clear(c.Name)
		}
	}
	d.becomeReady()
}

// rollBack goes as far as it can without waiting.
func (d *daemon) rollBack() error {
	h, node := &d.handover, d.flannelNode()
	if !h.released {
		if err := node.Release(h.self); err != nil {
			return err
		}
	}
	// On every pass, since our conflist starts pods until flannel serves.
	if err := podnet.HandToFlannel(); err != nil {
		return fmt.Errorf("handing over the pods: %w", err)
	}
	h.released = true
	if h.stage == takeover.Done {
		return nil
	}
	h.stage = takeover.Released
	if h.retired.IsZero() {
		if err := node.FlannelServes(); err != nil {
			h.detail = err.Error()
			return nil
		}
		if err := node.RestoreConflists(); err != nil {
			return err
		}
		_, conflistErr := nodefiles.Remove(nodefiles.ConflistPath(d.cfg.CNI), false)
		_, rulesErr := firewall.Remove(false)
		_, routesErr := d.router.Remove(false)
		if err := errors.Join(conflistErr, rulesErr, routesErr); err != nil {
			return err
		}
		h.retired, h.detail = time.Now(), "waiting for the runtime to use flannel's conflist"
	}
	if time.Since(h.retired) < lastADD {
		return nil
	}
	_, err := nodefiles.Remove(nodefiles.RunDir+"/node.json", false)
	if err := errors.Join(err, node.DisownBridge(), podnet.HandToFlannel()); err != nil {
		return err
	}
	h.stage, h.detail = takeover.Done, ""
	return nil
}

// answerRequest keeps the Node's annotation in step with the work. With a
// release it also tells k3snet's peers to treat the node as flannel's.
func (d *daemon) answerRequest(ctx context.Context) {
	h := &d.handover
	if d.client == nil || h.self == nil || h.request != takeover.None && h.stage == "" {
		return
	}
	changes := map[string]any{}
	have := h.self.Own.Annotations
	if want := (takeover.Answer{Request: h.request, Stage: h.stage, Detail: h.detail}).String(); want != have[takeover.Key] {
		if changes[takeover.Key] = want; want == "" {
			changes[takeover.Key] = nil
		}
	}
	if _, ok := have[cluster.NodeAnnotation]; ok && h.released {
		changes[cluster.NodeAnnotation] = nil
	}
	if len(changes) == 0 || h.sending.Swap(true) {
		return
	}
	path := "/api/v1/nodes/" + url.PathEscape(d.name) + "/status"
	patch := map[string]any{"metadata": map[string]any{"uid": h.self.UID, "annotations": changes}}
	d.tasks.Go(func() {
		wait := handoverPoll
		if err := d.client.Patch(ctx, path, kube.StrategicPatch, patch, nil); err != nil && ctx.Err() == nil {
			wait = afterRefuse
			slog.Warn("cannot write the annotation "+takeover.Key, "error", err)
		}
		time.AfterFunc(wait, func() {
			h.sending.Store(false)
			d.queue.now(checkFiles)
		})
	})
}
