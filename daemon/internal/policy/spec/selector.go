package spec

import "slices"

// Labels are an object's labels.
type Labels map[string]string

// Selector matches labels that meet all of its requirements, so an empty one matches all. It is sorted by key, and Values are sorted.
type Selector []Requirement

// Requirement is met if the label is there, with one of Values if there are any; or, with Not, if that is not so.
type Requirement struct {
	Key    string
	Values []string
	Not    bool
}

// Matches reports whether the labels meet every requirement.
func (s Selector) Matches(labels Labels) bool {
	for _, r := range s {
		value, found := labels[r.Key]
		if found && len(r.Values) > 0 {
			found = slices.Contains(r.Values, value)
		}
		if found == r.Not {
			return false
		}
	}
	return true
}
