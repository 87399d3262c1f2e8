// Package rollout keeps a daemon unready whose settings or version cut its node off, so
// that a rollout stops at the first node. Pods start there all the same.
package rollout

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"time"

	"k3snet.io/k3snet/daemon/internal/canary"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

const (
	// peersHear is the time that peers get to act on new annotations. Until then they may answer by the old path.
	peersHear = time.Second
	// recheck is how often the forwarding probes are asked while they are in doubt.
	recheck = 100 * time.Millisecond

	advice = "Undo the change, or mend the cause. If the nodes can only change together, restart all their daemons at once. " +
		"To go on regardless, set node.skipRolloutCheck"
)

// record is the stored form of layout.ProvenFile. It lists what fails, which is little.
type record struct {
	// Settings is a digest of the settings and the version that last passed.
	Settings string   `json:"settings"`
	Failing  []string `json:"failing,omitempty"`
	// Reached is set if the pods of some peer were reached.
	Reached bool `json:"reached,omitempty"`
	// Cut is set if the node did not forward its pods' traffic.
	Cut bool `json:"cut,omitempty"`
}

// Part holds the trial, and afterwards keeps the record for the next one.
type Part struct {
	Config     *config.Config
	Peers      *probe.Part
	Forwarding *canary.Part

	settings string
	// stored is zero if there is no record. servedSinceBoot is set if an earlier daemon has opened the node.
	stored          record
	servedSinceBoot bool

	onTrial, failed bool
	begun           time.Time
	warned          bool
}

// Open starts a trial unless these very settings have passed one.
func (r *Part) Open(_ context.Context, f *plan.Facts) error {
	r.settings = digest(*r.Config)
	if !files.ReadJSON(layout.ProvenFile, &r.stored) {
		r.stored = record{}
	}
	earlier, _ := pods.ReadSettings()
	r.servedSinceBoot = earlier.Ready || earlier.WasReady
	r.onTrial = r.stored.Settings != r.settings && !r.Config.Node.SkipRolloutCheck
	f.OnTrial = r.onTrial
	return nil
}

// digest covers the preshared key, which a Secret may change under the same name.
func digest(cfg config.Config) string {
	key, _ := files.Read(cfg.WireGuard.PSKFile, files.MaxState) // routing reports on it
	key, cfg.WireGuard.PSK = append(key, cfg.WireGuard.PSK...), ""
	text, _ := cfg.Marshal() // it has been validated
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", version.String(), text, key)))
}

// Apply is polled.
func (r *Part) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	switch {
	case r.onTrial && (r.isNew(p) || p.Ownership.Owner == plan.HandedBack):
		r.pass(&o)
	case r.onTrial && p.Gate.Served && (audit || !r.failed):
		r.try(ctx, p, &o)
	}
	if !r.onTrial && p.Gate.Served && (audit || r.stored.Settings != r.settings) {
		r.store(p.Network)
	}
	return o
}

// isNew reports whether no daemon has served the node. The first release kept no record, but left these traces.
func (r *Part) isNew(p *plan.Plan) bool {
	if p.First == nil || r.stored.Settings != "" || r.servedSinceBoot {
		return false
	}
	return p.First.Listed || p.First.Offer == nil || p.First.Offer.Flannel
}

func (r *Part) pass(o *loop.Outcome) {
	r.onTrial, o.Learn = false, func(f *plan.Facts) { f.OnTrial = false }
	o.Found(status.Rollout, nil, loop.Unready, "")
}

func (r *Part) try(ctx context.Context, p *plan.Plan, o *loop.Outcome) {
	if r.begun.IsZero() {
		r.begun = time.Now()
	}
	republished := p.Self != nil && !maps.Equal(p.First.Own.Annotations, p.Self.Own.Annotations)
	if o.Again = peersHear - time.Since(r.begun); republished && o.Again > 0 {
		return
	}
	known, err := r.Forwarding.Cut()
	if r.stored.Settings == "" || r.stored.Cut {
		err = nil // it may never have worked
	} else if !known {
		o.Again = recheck
		return
	}
	if err == nil {
		err = lostPeers(ctx, p.Network, r.stored, !r.servedSinceBoot)
	}
	switch {
	case ctx.Err() != nil:
	case err == nil:
		r.pass(o)
	default:
		r.failed = true
		o.Found(status.Rollout, fmt.Errorf("since the settings or the version changed, %w", err), loop.Unready, advice)
	}
}

// store only warns: without the file, the next trial is like the first.
func (r *Part) store(n *plan.Network) {
	now := record{Settings: r.settings, Failing: r.Peers.Failing(n, r.stored.Failing), Cut: r.stored.Cut}
	// A daemon that has just started knows of no peer yet.
	now.Reached = r.stored.Reached || r.Peers.ReachesAny(n)
	if len(now.Failing) == 0 {
		now.Failing = nil
	}
	if known, err := r.Forwarding.Cut(); known {
		now.Cut = err != nil
	}
	if reflect.DeepEqual(now, r.stored) && files.Exists(layout.ProvenFile) {
		return
	}
	err := files.WriteJSON(layout.ProvenFile, now)
	if err == nil {
		r.stored = now
	} else if !r.warned {
		r.warned = true
		slog.Warn("cannot note which peers answer, for the next change of settings", "error", err)
	}
}

// Owned lists the record.
func (*Part) Owned(context.Context) ([]kernel.Item, error) {
	return append(files.FileItem(layout.ProvenFile), files.EmptyDir(layout.StateDir)), nil
}
