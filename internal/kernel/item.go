// Package kernel and the packages below it are the only code that talks to the
// kernel, for plugin and daemon alike.
package kernel

import "errors"

// Item is something on the node that can be removed. A dry run lists items, and
// a real run removes them.
type Item struct {
	// Name is for people, such as "link cni0". An item without one is not listed.
	Name string
	// Remove takes it for success if the thing has gone already.
	Remove func() error
}

// Names lists the items that have a name.
func Names(items []Item) (names []string) {
	for _, item := range items {
		if item.Name != "" {
			names = append(names, item.Name)
		}
	}
	return names
}

// Remove removes the items in order, and carries on past errors.
func Remove(items []Item) error {
	var errs []error
	for _, item := range items {
		errs = append(errs, item.Remove())
	}
	return errors.Join(errs...)
}
