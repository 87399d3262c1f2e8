// Package cluster knows the Nodes: it follows them in the API or in a file,
// and publishes this node's part.
package cluster

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// Store holds the Nodes as last seen. It is safe for concurrent use.
type Store struct {
	changed func()

	mu       sync.Mutex
	nodes    map[string]*plan.Node
	sorted   []*plan.Node // nil after a change
	synced   bool
	arrivals uint64
	err      error
}

// NewStore returns an empty Store. changed must not block.
func NewStore(changed func()) *Store {
	return &Store{changed: changed}
}

// View is the cluster at one moment.
type View struct {
	// Synced is false until a complete list has arrived.
	Synced bool
	// Nodes are sorted by name and shared: do not change them.
	Nodes []*plan.Node
	// Err says why Nodes may be out of date.
	Err error
}

// Node returns the named Node, or nil.
func (v View) Node(name string) *plan.Node {
	i, ok := slices.BinarySearchFunc(v.Nodes, name, func(n *plan.Node, name string) int { return strings.Compare(n.Name, name) })
	if !ok {
		return nil
	}
	return v.Nodes[i]
}

// View returns the present state.
func (s *Store) View() View {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sorted == nil {
		s.sorted = slices.SortedFunc(maps.Values(s.nodes), func(a, b *plan.Node) int { return strings.Compare(a.Name, b.Name) })
	}
	return View{Synced: s.synced, Nodes: s.sorted, Err: s.err}
}

func (s *Store) get(name string) *plan.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.nodes[name]
}

// stamp gives a Node that is not yet stored its place in the order of arrival.
func (s *Store) stamp(n *plan.Node) {
	old := s.nodes[n.Name]
	switch {
	case old == n:
	case old != nil && old.UID == n.UID && slices.Equal(old.Ranges(), n.Ranges()):
		n.Arrival = old.Arrival
	default:
		n.Arrival = s.arrivals
	}
}

func (s *Store) update(change func()) {
	s.mu.Lock()
	s.arrivals++
	change()
	s.sorted = nil
	s.mu.Unlock()
	s.changed()
}

func (s *Store) replace(nodes map[string]*plan.Node) {
	s.update(func() {
		for _, n := range nodes {
			s.stamp(n)
		}
		s.nodes, s.synced, s.err = nodes, true, nil
	})
}

func (s *Store) put(n *plan.Node) {
	s.update(func() {
		s.stamp(n)
		s.nodes[n.Name] = n
	})
}

func (s *Store) remove(name string) {
	s.update(func() { delete(s.nodes, name) })
}

func (s *Store) setErr(err error) {
	s.mu.Lock()
	same := (err == nil) == (s.err == nil) && (err == nil || err.Error() == s.err.Error())
	s.err = err
	s.mu.Unlock()
	if !same {
		s.changed()
	}
}
