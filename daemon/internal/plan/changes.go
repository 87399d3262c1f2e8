package plan

import (
	"iter"
	"slices"
	"strings"
)

func nodeName(n *Node) string { return n.Name }
func peerName(p *Peer) string { return p.Node.Name }

func byName(a, b *Peer) int { return strings.Compare(peerName(a), peerName(b)) }

func search[T any](list []*T, name string, nameOf func(*T) string) (int, bool) {
	return slices.BinarySearchFunc(list, name, func(e *T, name string) int { return strings.Compare(nameOf(e), name) })
}

func find[T any](list []*T, name string, nameOf func(*T) string) *T {
	if i, ok := search(list, name, nameOf); ok {
		return list[i]
	}
	return nil
}

// FindNode returns the named one of Nodes that are sorted by name, or nil.
func FindNode(nodes []*Node, name string) *Node { return find(nodes, name, nodeName) }

// Peer returns the named peer, or nil.
func (n *Network) Peer(name string) *Peer { return find(n.Peers, name, peerName) }

// Changes yields each peer that differs between two networks, as it was and as it
// is. Where it did not or does not exist it is an empty Peer. A nil network has no peers.
func Changes(before, after *Network) iter.Seq2[*Peer, *Peer] {
	peers := func(n *Network) []*Peer {
		if n == nil {
			return nil
		}
		return n.Peers
	}
	return differences(peers(before), peers(after), peerName, &Peer{})
}

// differences walks two lists that are sorted by name. An entry that has not
// changed costs one comparison of pointers.
func differences[T any](before, after []*T, nameOf func(*T) string, absent *T) iter.Seq2[*T, *T] {
	return func(yield func(*T, *T) bool) {
		for a, b := before, after; len(a) > 0 || len(b) > 0; {
			same := 0
			for same < len(a) && same < len(b) && a[same] == b[same] {
				same++
			}
			a, b = a[same:], b[same:]
			was, is := absent, absent
			switch {
			case len(a)+len(b) == 0:
			case len(a) > 0 && len(b) > 0 && nameOf(a[0]) == nameOf(b[0]):
				was, is, a, b = a[0], b[0], a[1:], b[1:]
			case len(b) == 0 || len(a) > 0 && nameOf(a[0]) < nameOf(b[0]):
				was, a = a[0], a[1:]
			default:
				is, b = b[0], b[1:]
			}
			if was != is && !yield(was, is) {
				return
			}
		}
	}
}
