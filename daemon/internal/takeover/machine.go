package takeover

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// lastADD is how long a runtime may go on using a conflist that is gone.
const lastADD = time.Second

// Phase is where the node is between its two owners.
type Phase int

// The phases. A takeover goes down the first group and a rollback the second.
const (
	Looking  Phase = iota // nothing is known yet
	Held                  // it is flannel's, and nothing may be changed
	Adopting              // its devices are becoming ours
	Clearing              // ours; flannel's routes, rules and conflist are left
	Proving               // ours; no peer has answered yet
	Serving               // ours, and there is nothing to do

	StandingDown // the parts are stopping, and then the devices become flannel's
	Awaiting     // flanneld may start
	Retiring     // it serves, so all that we own can go
	Draining     // the runtime may still call our plugin
	Returned     // it is flannel's again
)

// Action is what a phase needs done. Each reads what is there and can be repeated.
type Action int

// The actions.
const (
	Wait Action = iota
	Look
	Adopt
	Clear
	Prove
	Release
	Await
	Retire
	Finish
)

// State is the takeover's. It only saves work: a new daemon finds all of it
// again on the node and its Node. Its methods are pure.
type State struct {
	// Forced is --takeover, which holds until the first rollback.
	Forced bool
	Phase  Phase

	request  Request
	badLabel error
	labelled bool
	// verified is set if an earlier daemon finished this very takeover.
	verified bool
	found    Findings
	// left says what the phase waits for, and err why its action failed.
	left    string
	err     error
	retired time.Time
}

// Findings say whose the node is.
type Findings struct {
	// Signs name what there is of flannel's. Flannels is set if they outweigh
	// what there is of ours.
	Signs    []string
	Flannels bool
	// InForce is set if the runtime calls our plugin, and Adopted if one of our
	// VXLAN devices is or was flannel's.
	InForce, Adopted bool
	// Mismatch says why taking a node that is flannel's would cut traffic.
	Mismatch error
	// Stranded says why no peer would talk to a new node, as all run flannel.
	Stranded error
}

// Result is what came of an Action.
type Result struct {
	// Found is that of Look.
	Found Findings
	// Left says what is still to happen, if the action found the node not there yet.
	Left string
	Err  error
	At   time.Time
}

// Taking reports whether the operator has said that flannel is stopped.
func (s State) Taking() bool { return s.request == Take || s.Forced && s.badLabel == nil }

func (s State) ours() bool { return s.Phase >= Clearing && s.Phase <= Serving }

func (s State) enter(phase Phase) State {
	s.Phase, s.left, s.err = phase, "", nil
	return s
}

// follow takes in the Node's label.
func (s State) follow(self *plan.Node) State {
	request, badLabel := Requested(self.Own.Labels)
	changed := request != s.request || (badLabel == nil) != (s.badLabel == nil)
	if !s.labelled {
		s.verified = request == Take && Answered(self.Own.Annotations) == Answer{Request: Take, Stage: Done}
	} else if changed {
		s.verified = false
	}
	s.request, s.badLabel, s.labelled = request, badLabel, true
	switch {
	case changed && request == Rollback:
		s.Forced = false
		return s.enter(StandingDown)
	case changed && !s.ours():
		return s.enter(Looking)
	case s.ours() && !s.Taking():
		return s.enter(Serving)
	case changed:
		return s.enter(Clearing)
	}
	return s
}

// Next takes in a plan, and returns what to do now.
func (s State) Next(p *plan.Plan, now time.Time) (State, Action) {
	if p.Self != nil {
		s = s.follow(p.Self)
	}
	switch s.Phase {
	case Looking, Held:
		if p.Self != nil && (p.Proposed != nil || p.Unplanned != nil) {
			return s, Look
		}
	case Adopting:
		return s, Adopt
	case Clearing, Proving:
		// flannel's state goes only once all of ours stands.
		if left := unfinished(p); left != "" {
			s.left = left
			return s, Wait
		}
		if s.Phase == Clearing {
			return s, Clear
		}
		return s, Prove
	case StandingDown:
		if p.Ownership.Owner == plan.HandedBack && p.Progress.Idle {
			return s, Release
		}
	case Awaiting:
		return s, Await
	case Retiring:
		return s, Retire
	case Draining:
		s.left = "waiting for the runtime to use flannel's conflist"
		if now.Sub(s.retired) >= lastADD {
			return s, Finish
		}
	case Returned:
		// k3s's policy controller saves and restores the table filter just as flannel
		// starts, and so can bring back what was retired.
		return s, Finish
	}
	return s, Wait
}

func unfinished(p *plan.Plan) string {
	switch {
	case len(p.Gate.Obstacles) > 0:
		return p.Gate.Obstacles[0]
	case len(p.Progress.Gaps) > 0:
		return p.Progress.Gaps[0]
	case !p.Gate.Served:
		return "publishing the node"
	}
	return ""
}

// After takes in the result of the action that Next asked for.
func (s State) After(r Result) State {
	s.left, s.err = r.Left, r.Err
	switch {
	case r.Err != nil, r.Left != "", s.Phase == Returned:
		return s
	case s.Phase == Looking, s.Phase == Held:
		s.found = r.Found
		return s.enter(s.verdict())
	case s.Phase == Retiring:
		s.retired = r.At
	case s.Phase == Clearing && s.request != Take:
		return s.enter(Serving) // nobody waits for a proof
	}
	return s.enter(s.Phase + 1)
}

// verdict is the gate: until the node is ours, nothing is written to the kernel
// or to the Node's other annotations.
func (s State) verdict() Phase {
	f := s.found
	switch {
	case f.Flannels && s.Taking() && f.Mismatch == nil:
		return Adopting
	case f.Flannels, f.Stranded != nil && !s.Taking():
		return Held
	case !s.Taking():
		return Serving
	case len(f.Signs) == 0 && (s.verified || s.request != Take):
		return Serving
	}
	return Clearing
}

// Polls reports whether the phase waits for something that sends no news.
func (s State) Polls() bool {
	return s.Phase == Proving || s.Phase == Awaiting || s.Phase == Draining
}

// refusal says why a node that is held cannot be taken, if it cannot.
func (s State) refusal() error {
	if s.found.Flannels {
		return s.found.Mismatch
	}
	return s.found.Stranded
}

// Ownership is the state as a fact for the plan.
func (s State) Ownership() plan.Ownership {
	o := plan.Ownership{Adopted: s.found.Adopted, Unreleased: s.labelled && s.request != Rollback}
	switch {
	case s.ours():
		o.Owner = plan.Ours
	case s.Phase >= StandingDown:
		o.Owner = plan.HandedBack
	case s.Phase == Looking:
	case s.Taking():
		o.Owner = plan.Contested
	default:
		o.Owner = plan.Flannels
	}
	if answer, ok := s.answer(); ok {
		o.Answer = &plan.Answer{Text: answer.String(), Withdrawn: s.Phase > StandingDown}
	}
	return o
}

// answer reports false while there is nothing to say yet.
func (s State) answer() (Answer, bool) {
	a := Answer{Request: s.request, Stage: Working, Detail: s.left}
	fault := s.err
	switch s.Phase {
	case Looking:
		return a, s.labelled && s.request == None
	case StandingDown:
		if fault == nil {
			return a, false
		}
	case Held:
		a.Stage, fault = Done, s.refusal() // done, for a check
		if fault != nil {
			a.Stage = Refused
		}
	case Adopting:
		a.Detail = "adopting flannel's devices"
	case Awaiting, Retiring, Draining:
		a.Stage = Released
	case Serving, Returned:
		a.Stage = Done
	}
	if fault != nil {
		a.Detail = strings.ReplaceAll(fault.Error(), "\n", "; ")
	}
	return a, true
}

// Fault is what the operator should know of the state, if anything.
type Fault struct {
	Err     error
	Advice  string
	Unready bool
}

// Fault takes the node's name, or none if the Nodes come from a file.
func (s State) Fault(node string) Fault {
	switch {
	case s.err != nil && s.ours():
		return Fault{Err: s.err, Advice: "Pod traffic goes on. The daemon keeps trying"}
	case s.err != nil && s.Phase >= StandingDown:
		return Fault{Err: fmt.Errorf("handing the node back to flannel: %w", s.err), Unready: true}
	case s.err != nil:
		return Fault{Err: s.err, Unready: true}
	case s.Phase == Held && s.Taking():
		return Fault{Err: fmt.Errorf("refusing to take over from flannel: %w", s.refusal()), Advice: "Nothing was changed", Unready: true}
	case s.Phase == Held:
		return s.heldFault(node)
	case s.Phase == Returned:
		return Fault{Err: errors.New("the node is flannel's again"), Advice: "Remove the label " + Key}
	case s.Phase >= StandingDown:
		return Fault{Err: errors.New("the node is released to flannel and follows no change of the cluster"), Advice: "Start flannel on it"}
	}
	return Fault{Err: s.badLabel}
}

func (s State) heldFault(node string) Fault {
	evidence := "so are all the others"
	if s.found.Flannels {
		evidence = "found: " + strings.Join(s.found.Signs, ", ")
	}
	advice := "Stop flannel, and start this daemon with --takeover"
	if node != "" {
		advice = fmt.Sprintf("Run kubectl k3snet migrate; or stop flannel and then run: kubectl label node %s %s=true --overwrite", node, Key)
	}
	held := fmt.Errorf("this node is flannel's, so k3snet waits and changes nothing (%s)", evidence)
	// While flannel's plugin starts the pods, a rollout has nothing to wait for.
	return Fault{Err: errors.Join(held, s.refusal(), s.badLabel), Advice: advice, Unready: s.found.InForce}
}
