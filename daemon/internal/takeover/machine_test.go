package takeover

import (
	"errors"
	"flag"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"k3snet.io/k3snet/daemon/internal/plan"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	m.Run()
}

var flannels = Findings{Flannels: true, Signs: []string{"link flannel.1"}}

// world plays the loop and the node for a State.
type world struct {
	State
	label, annotation string
	found             Findings
	stands, idle      bool
	now               time.Time
}

func (w *world) plan() *plan.Plan {
	own := &plan.Own{Labels: map[string]string{}, Annotations: map[string]string{Key: w.annotation}}
	if w.label != "" {
		own.Labels[Key] = w.label
	}
	p := &plan.Plan{Self: &plan.Node{Own: own}, Proposed: &plan.Network{}, Ownership: w.Ownership()}
	p.Gate.Served, p.Progress.Idle = w.stands && p.Ownership.Owner == plan.Ours, w.idle
	return p
}

// step makes one move, whose action ends with r.
func (w *world) step(r Result) (action Action) {
	w.State, action = w.Next(w.plan(), w.now)
	if action != Wait {
		r.Found, r.At = w.found, w.now
		w.State = w.After(r)
	}
	if answer := w.Ownership().Answer; answer != nil {
		w.annotation = answer.Text
	}
	return action
}

// want runs until nothing new happens, with every action working.
func (w *world) want(t *testing.T, owner plan.Owner, annotation string, actions ...Action) {
	t.Helper()
	var did []Action
	for range 10 {
		if action := w.step(Result{}); action != Wait && !slices.Contains(did, action) {
			did = append(did, action)
		}
	}
	if !slices.Equal(did, actions) || w.Ownership().Owner != owner || w.annotation != annotation {
		t.Fatalf("actions %v, owner %d, answer %q; want %v, %d, %q", did, w.Ownership().Owner, w.annotation, actions, owner, annotation)
	}
}

func TestTakeoverAndRollback(t *testing.T) {
	w := &world{found: flannels}
	w.want(t, plan.Flannels, "", Look)
	w.label = "check"
	w.want(t, plan.Flannels, "check/done", Look)
	w.label = "true"
	w.want(t, plan.Ours, "true/working: publishing the node", Look, Adopt)
	w.stands = true
	w.want(t, plan.Ours, "true/done", Clear, Prove)

	w.label = "rollback"
	w.want(t, plan.HandedBack, "true/done")
	w.idle = true
	w.want(t, plan.HandedBack, "rollback/released: waiting for the runtime to use flannel's conflist", Release, Await, Retire)
	w.now = w.now.Add(lastADD)
	w.want(t, plan.HandedBack, "rollback/done", Finish)
	w.label = ""
	w.want(t, plan.Flannels, "", Look)
}

func TestMismatchIsRefused(t *testing.T) {
	w := &world{found: flannels, label: "check"}
	w.found.Mismatch = errors.New("VNI\nport")
	w.want(t, plan.Flannels, "check/refused: VNI; port", Look)
	if fault := w.Fault("n1"); fault.Unready || !errors.Is(fault.Err, w.found.Mismatch) {
		t.Errorf("while flannel starts the pods: %+v", fault)
	}
	w.label = "true"
	w.want(t, plan.Contested, "true/refused: VNI; port", Look)
	if !w.Fault("n1").Unready {
		t.Error("a refused takeover is ready")
	}
}

func TestRestartVerifiesNothingTwice(t *testing.T) {
	w := &world{label: "true", annotation: "true/done", stands: true}
	w.want(t, plan.Ours, "true/done", Look)
	w = &world{label: "true", annotation: "true/working", stands: true}
	w.want(t, plan.Ours, "true/done", Look, Clear, Prove)
}

func TestFlagDoesNotOutliveARollback(t *testing.T) {
	w := &world{State: State{Forced: true}, found: flannels, stands: true, idle: true}
	w.want(t, plan.Ours, "", Look, Adopt, Clear)
	w.label = "rolback"
	w.want(t, plan.Ours, "")
	w.label = "rollback"
	w.step(Result{})
	w.label = ""
	w.want(t, plan.Flannels, "", Look)
}

// Whatever the operator does and whatever fails, nothing of flannel's is touched
// without permission, and neither owner's state goes before the other's stands.
func TestNoStoryBreaksTheOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		forced := rapid.Bool().Draw(t, "forced")
		w := &world{State: State{Forced: forced}, found: flannels}
		var adopted, released, flannelServes bool
		for range 60 {
			if rapid.IntRange(0, 5).Draw(t, "relabel") == 0 {
				w.label = rapid.SampledFrom([]string{"", "check", "true", "true", "rollback", "rollback", "rolback"}).Draw(t, "label")
				flannelServes = flannelServes && w.label == "rollback"
			}
			w.stands, w.idle, w.now = rapid.Bool().Draw(t, "stands"), rapid.Bool().Draw(t, "idle"), w.now.Add(400*time.Millisecond)
			w.found.Mismatch = rapid.SampledFrom([]error{nil, nil, errors.New("VNI")}).Draw(t, "mismatch")
			r := rapid.SampledFrom([]Result{{}, {}, {}, {Err: errors.New("failed")}}).Draw(t, "result")
			forced = forced && w.label != "rollback"
			permitted := w.label == "true" || forced && w.label != "rolback"

			action := w.step(r)
			allowed := map[Action]bool{
				Wait: true, Look: true, Adopt: permitted, Clear: permitted && adopted && w.stands, Prove: adopted,
				Release: w.label == "rollback" && w.idle, Await: released, Retire: flannelServes, Finish: flannelServes,
			}
			if !allowed[action] {
				t.Fatalf("action %d in %+v", action, w)
			}
			if r.Err == nil {
				adopted = action == Adopt || adopted && action != Release
				released = action == Release || released && action != Adopt
				flannelServes = flannelServes || action == Await
			}
			if w.Ownership().Owner == plan.Ours && !adopted {
				t.Fatalf("ours without adoption: %+v", w)
			}
		}
	})
}
