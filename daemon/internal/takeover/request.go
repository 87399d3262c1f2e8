// Package takeover is the state machine by which a node moves from flannel to
// k3snet and back, under running pods. It touches nothing: package handover
// carries out its actions.
package takeover

import (
	"fmt"
	"strings"
)

// Key names the Node label that holds a Request, and the Node annotation that
// holds the daemon's Answer.
const Key = "k3snet.io/takeover"

// Request is what the operator wants of a node.
type Request string

// The requests.
const (
	None     Request = ""
	Check    Request = "check"    // say whether Take would be accepted
	Take     Request = "true"     // flannel has stopped: take the node
	Rollback Request = "rollback" // give the node to flannel
)

// Requested reads a Node's labels. An unknown value is an error, since a
// misspelt "rollback" must not take the node from a running flannel.
func Requested(labels map[string]string) (Request, error) {
	value, ok := labels[Key]
	switch v := strings.ToLower(value); {
	case !ok, v == "false", v == "no", v == "0":
		return None, nil
	case v == "", v == "true", v == "yes", v == "1":
		return Take, nil
	case v == string(Check), v == string(Rollback):
		return Request(v), nil
	}
	return None, fmt.Errorf("label %s is %q: use true, check or rollback", Key, value)
}

// Stage is how far a Request has come.
type Stage string

// The stages.
const (
	Refused  Stage = "refused"  // nothing was changed
	Working  Stage = "working"  // begun; the detail says what is left
	Released Stage = "released" // of a Rollback: flannel may start
	Done     Stage = "done"
)

// Answer repeats its Request, so that an earlier one cannot be mistaken for it.
type Answer struct {
	Request Request
	Stage   Stage
	Detail  string
}

// String gives the annotation's value, which is empty for the zero Answer.
func (a Answer) String() string {
	switch {
	case a.Request == None:
		return ""
	case a.Detail == "":
		return fmt.Sprintf("%s/%s", a.Request, a.Stage)
	}
	return fmt.Sprintf("%s/%s: %.1000s", a.Request, a.Stage, a.Detail)
}

// Answered reads a Node's annotations.
func Answered(annotations map[string]string) Answer {
	head, detail, _ := strings.Cut(annotations[Key], ": ")
	request, stage, _ := strings.Cut(head, "/")
	return Answer{Request(request), Stage(stage), detail}
}
