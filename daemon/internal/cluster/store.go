package cluster

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// View is the cluster at one moment.
type View struct {
	// Synced is false until a complete list has arrived.
	Synced bool
	// Nodes are sorted by name and shared: do not change them. Views have the
	// very same slice until a Node changes, and a Node that has not changed
	// keeps its pointer.
	Nodes []*plan.Node
	// Err says why Nodes may be out of date.
	Err error
	// Refused is set if Err is about credentials or rights, and is not the
	// brief refusal of an API server that is restarting.
	Refused bool
}

// Node returns the named Node, or nil.
func (v View) Node(name string) *plan.Node {
	if i, found := v.search(name); found {
		return v.Nodes[i]
	}
	return nil
}

func (v View) search(name string) (int, bool) {
	return slices.BinarySearchFunc(v.Nodes, name, func(n *plan.Node, name string) int { return strings.Compare(n.Name, name) })
}

// Store holds the Nodes as last seen. It is safe for concurrent use.
type Store struct {
	changed func()

	mu   sync.Mutex
	view View
	// shared is set while a caller may hold view.Nodes.
	shared   bool
	arrivals uint64
}

// NewStore returns an empty Store. changed is called when the View has changed,
// and must not block.
func NewStore(changed func()) *Store {
	return &Store{changed: changed}
}

// View returns the present state.
func (s *Store) View() View {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shared = true
	return s.view
}

func (s *Store) get(name string) *plan.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.view.Node(name)
}

// update runs change under the lock. change reports whether it did anything.
func (s *Store) update(change func() bool) {
	s.mu.Lock()
	s.arrivals++
	changed := change()
	s.mu.Unlock()
	if changed {
		s.changed()
	}
}

// admit gives n its place in the order of arrival. It returns the stored Node
// if that says the same, and else n.
func (s *Store) admit(n *plan.Node) *plan.Node {
	old := s.view.Node(n.Name)
	switch {
	case old == n:
		return old
	case old != nil && old.UID == n.UID && slices.Equal(old.Ranges(), n.Ranges()):
		n.Arrival = old.Arrival
	default:
		n.Arrival = s.arrivals
	}
	if reflect.DeepEqual(old, n) {
		return old
	}
	return n
}

// unshare makes view.Nodes safe to change, with room for one more.
func (s *Store) unshare() {
	if s.shared {
		s.view.Nodes, s.shared = append(make([]*plan.Node, 0, len(s.view.Nodes)+1), s.view.Nodes...), false
	}
}

// Replace takes over a complete list, in any order.
func (s *Store) Replace(nodes []*plan.Node) {
	slices.SortFunc(nodes, func(a, b *plan.Node) int { return strings.Compare(a.Name, b.Name) })
	s.update(func() bool {
		for i, n := range nodes {
			nodes[i] = s.admit(n)
		}
		if slices.Equal(nodes, s.view.Nodes) {
			wasCurrent := s.view.Synced && s.view.Err == nil
			s.view = View{Synced: true, Nodes: s.view.Nodes}
			return !wasCurrent
		}
		s.view, s.shared = View{Synced: true, Nodes: nodes}, false
		return true
	})
}

// Put adds or changes a Node.
func (s *Store) Put(n *plan.Node) {
	s.update(func() bool {
		i, found := s.view.search(n.Name)
		n = s.admit(n)
		if found && s.view.Nodes[i] == n {
			return false
		}
		s.unshare()
		if found {
			s.view.Nodes[i] = n
		} else {
			s.view.Nodes = slices.Insert(s.view.Nodes, i, n)
		}
		return true
	})
}

// Remove forgets a Node.
func (s *Store) Remove(_, name string) {
	s.update(func() bool {
		i, found := s.view.search(name)
		if found {
			s.unshare()
			s.view.Nodes = slices.Delete(s.view.Nodes, i, i+1)
		}
		return found
	})
}

// SetErr sets the View's Err and Refused.
func (s *Store) SetErr(err error, refused bool) {
	s.update(func() bool {
		// Every attempt makes a new error, which is news only if it reads differently.
		news := fmt.Sprint(err) != fmt.Sprint(s.view.Err) || refused != s.view.Refused
		s.view.Err, s.view.Refused = err, refused
		return news
	})
}
