package verdict

import (
	"slices"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Step is a rule in its place among all that apply to a pod.
type Step struct {
	Policy *spec.Policy
	// Index is the rule's place in the policy, or Isolation.
	Index int
	*spec.Rule
}

// Isolation stands for the denial of all that no NetworkPolicy allows. Its Policy is the last that isolates the pod.
const Isolation = -1

var denyAll = &spec.Rule{Action: spec.Deny, AllPeers: true, AllPorts: true}

// Selecting returns the policies that have something to say about a pod, in their order.
func Selecting(policies []*spec.Policy, pod *spec.Identity, namespace spec.Labels) (selecting []*spec.Policy) {
	for _, p := range policies {
		if Selects(&p.Subject, pod, namespace) && (p.Isolates != [2]bool{} || len(p.Rules[spec.Ingress])+len(p.Rules[spec.Egress]) > 0) {
			selecting = append(selecting, p)
		}
	}
	return selecting
}

// Steps lines up the rules of the policies that select a pod.
func Steps(selecting []*spec.Policy, d spec.Direction) (steps []Step) {
	var isolates *spec.Policy
	for i, p := range selecting {
		for index := range p.Rules[d] {
			steps = append(steps, Step{p, index, &p.Rules[d][index]})
		}
		if p.Isolates[d] {
			isolates = p
		}
		if lastOfTier := i == len(selecting)-1 || selecting[i+1].Tier != p.Tier; isolates != nil && lastOfTier {
			return append(steps, Step{isolates, Isolation, denyAll})
		}
	}
	return steps
}

// Decide walks the steps, and returns the verdict and the place of the step that gave it, or -1 if none did. A pod that is
// not known yet is allowed only what it would be whoever it turns out to be.
func Decide(steps []Step, match func(i int) Match) (allowed bool, by int) {
	return decideFrom(0, steps, match)
}

func decideFrom(start int, steps []Step, match func(i int) Match) (allowed bool, by int) {
	for i := start; i < len(steps); i++ {
		switch m, action := match(i), steps[i].Action; {
		case m == No:
		case action == spec.Accept && m == Yes:
			return true, i
		case action == spec.Deny:
			return false, i
		case action == spec.Pass:
			next := slices.IndexFunc(steps[i:], func(s Step) bool { return s.Policy.Tier != steps[i].Policy.Tier })
			if next < 0 {
				next = len(steps) - i
			}
			if allowed, by := decideFrom(i+next, steps, match); m == Yes || !allowed {
				return allowed, by
			}
		}
	}
	return true, -1
}
