package daemon

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// severity says whether a fault fails /readyz.
type severity bool

const (
	degraded severity = false
	unready  severity = true
)

// report sets a condition from err, and returns whether it holds.
func (d *daemon) report(name string, err error, s severity, advice string) bool {
	if err == nil {
		d.conditions.Clear(name)
		return true
	}
	d.conditions.Set(status.Condition{Name: name, Unready: bool(s), Message: err.Error(), Advice: advice})
	return false
}

// step is report for work that is worth trying again.
func (d *daemon) step(w work, name string, err error, s severity, advice string) bool {
	if err != nil {
		d.failed |= w
	}
	return d.report(name, err, s, advice)
}

// problem returns nil for an empty message.
func problem(message string) error {
	if message == "" {
		return nil
	}
	return errors.New(message)
}

// pass brings the node in line with the plan. Start, repair and every change
// of the cluster or the configuration come through here. One part's failure
// does not hold up the others.
func (d *daemon) pass(ctx context.Context, w work) error {
	d.failed &^= w
	defer d.answerRequest(ctx)
	if d.readRequest() {
		d.handBack()
		return nil
	}
	if d.handover.held && w&replan != 0 {
		w |= readHost // it was not followed during a rollback
	}
	old := d.plan
	if w&(replan|readHost) != 0 {
		if err := d.replan(w); err != nil {
			return err
		}
	}
	if d.plan == nil {
		d.explainWait()
		return nil
	}
	changed := d.plan != old
	if changed && (old == nil || !slices.Equal(old.PodCIDRs, d.plan.PodCIDRs)) {
		w = everything
	}
	d.applyNetwork(d.plan, w, changed)
	d.applyPods(w)
	if changed || w&(checkRoutes|reportPeers) != 0 {
		d.show()
		d.reportPeers()
	}
	d.publish(ctx)
	d.applyFiles()
	d.finishTakeover()
	return nil
}

func (d *daemon) applyNetwork(p *plan.Plan, w work, changed bool) {
	routes := changed || w&checkRoutes != 0
	if routes {
		d.step(checkRoutes, status.Tunnels, d.router.Tunnels(p, w&checkRoutes != 0), unready, "")
	}
	if d.router.Devices() == nil {
		// The links could not be listed, so nothing is known to be missing.
		d.failed |= w
		return
	}
	// Rules before routes: a range must not be routed while it would still be
	// masqueraded. They name the tunnels, which may have changed.
	if routes || w&checkRules != 0 {
		names := map[string]string{}
		for name, dev := range d.router.Devices() {
			names[name] = dev.Name
		}
		d.step(checkRules, status.Firewall, d.firewall.Apply(p, names, w&checkRules != 0), unready, "")
	}
	if w&checkSysctls != 0 {
		did, err := d.router.Forwarding(p)
		if d.step(checkSysctls, status.Forwarding, err, unready, "In a container, mount the host's /proc/sys/net at /host/proc/sys/net") && did && d.ready.Load() {
			d.repairs.note("sysctl")
		}
	}
	if routes {
		var err error
		d.routed, err = d.router.Routes(p, w&checkRoutes != 0)
		d.step(checkRoutes, status.Routes, err, unready, "")
		if len(d.routed.Refused) > 0 {
			d.failed |= checkRoutes
		}
		d.report(status.ForeignRoutes, shadowProblem(d.routed.Shadowed), degraded,
			"k3snet does not remove routes that it did not make. Delete them, and stop whatever adds them")
	}
	if routes || w&checkRules != 0 {
		if err := d.firewall.ForgetStaleFlows(); err != nil {
			slog.Warn("connections that began before their peer was known may stay masqueraded", "error", err)
		}
	}
	if w&checkForward != 0 {
		d.step(checkForward, status.ForwardAccept, d.firewall.AcceptForward(p), degraded,
			"Pod traffic is lost if that chain drops it. Install iptables, or accept the traffic yourself and turn firewall.acceptForward off")
	}
}

func shadowProblem(routes []string) error {
	if len(routes) == 0 {
		return nil
	}
	return errors.New("foreign routes take traffic that is meant for other nodes' pods: " + strings.Join(routes, ", "))
}

// show hands the state of the loop to the watchers and to the HTTP handlers.
func (d *daemon) show() {
	s := &snapshot{
		name: d.name, plan: d.plan, routed: d.routed, podNode: d.podNode,
		devices: d.router.Devices(), userspace: d.router.Userspace(), watched: map[int32]bool{},
	}
	for _, l := range d.host.Links {
		s.watched[l.Index] = true
	}
	for _, dev := range s.devices {
		s.watched[dev.Index] = true
	}
	d.shown.Store(s)
	d.accelerator.poke()
}
