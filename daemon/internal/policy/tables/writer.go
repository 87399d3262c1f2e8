package tables

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/pods/fence"
)

// Support says what the kernel lacks. Without Verdicts nothing can be enforced.
type Support struct {
	Verdicts, Frames, Log error
}

// Try asks the kernel, and changes nothing.
func Try(conn *nft.Conn, s Shape) (support Support) {
	if support.Log = conn.Try(s.verdicts()); support.Log != nil {
		s.Silent = true
		support.Verdicts = conn.Try(s.verdicts())
	}
	support.Frames = conn.Try(s.frames())
	return support
}

// Writer keeps the tables.
type Writer struct {
	Conn *nft.Conn
	Shape
	// NoFrames is for a kernel without the bridge family.
	NoFrames bool
}

// Equal reports whether both write the same rules.
func (w Writer) Equal(other Writer) bool {
	return w.NoFrames == other.NoFrames && reflect.DeepEqual(w.Shape, other.Shape)
}

func (w Writer) tables() []nft.Table {
	if w.NoFrames {
		return []nft.Table{w.verdicts()}
	}
	return []nft.Table{w.frames(), w.verdicts()}
}

// shared are the sets that the plugin writes too.
var shared = slices.Concat(fence.Free[:], fence.Judged[:], fence.Bound[:], []string{fence.Guarded, fence.Selected})

// IsShared reports whether the plugin writes a set too.
func IsShared(set string) bool { return slices.Contains(shared, set) }

// ReadShared returns what those sets hold.
func (w Writer) ReadShared() (fence.Content, error) {
	content := fence.Content{}
	for _, set := range shared {
		elements, err := w.Conn.Elements(fence.TableOf(set), nft.Set{Name: set})
		if err != nil {
			return nil, err
		}
		content[set] = elements
	}
	return content, nil
}

// Intact reports whether the rules are in place. Its cost does not grow with the cluster.
func (w Writer) Intact() (bool, error) {
	for _, t := range w.tables() {
		if ok, err := w.Conn.HasRules(t); !ok {
			return false, err
		}
	}
	return true, nil
}

// Change is elements to add and to remove.
type Change struct {
	Added, Removed fence.Content
}

// Compare adds what turns have into want.
func (c Change) Compare(have, want fence.Content) {
	sets := maps.Clone(have)
	maps.Copy(sets, want)
	for set := range sets {
		added, removed := kernel.Difference(have[set], want[set])
		c.Added[set], c.Removed[set] = append(c.Added[set], added...), append(c.Removed[set], removed...)
	}
}

// Sync makes the kernel hold want, which is every set's content. A table that is missing appears whole, in one transaction.
// The shared sets are taken to hold have, so that what the plugin has added since stays. It reports whether more than those changed.
func (w Writer) Sync(have, want fence.Content) (changed bool, err error) {
	have, want = maps.Clone(have), maps.Clone(want)
	for _, t := range w.tables() {
		for i, set := range t.Sets {
			t.Sets[i].Seeded, t.Sets[i].Elements = true, want[set.Name]
		}
		made, err := w.Conn.Ensure(t)
		if err != nil {
			return false, err
		}
		changed = changed || made.Any()
		for _, set := range t.Sets {
			if slices.ContainsFunc(made.Sets, func(c nft.SetChange) bool { return c.Set == set.Name }) {
				delete(have, set.Name)
				delete(want, set.Name)
			} else if !IsShared(set.Name) {
				if have[set.Name], err = w.Conn.Elements(t.ID, set); err != nil {
					return false, err
				}
			}
		}
	}
	change := Change{fence.Content{}, fence.Content{}}
	change.Compare(have, want)
	for set := range change.Added {
		changed = changed || !IsShared(set) && len(change.Added[set])+len(change.Removed[set]) > 0
	}
	return changed, w.Write(change)
}

// leadsToClass tells the sets that a packet meets first from those that it is led on to.
func leadsToClass(set string) bool {
	return IsShared(set) || strings.HasPrefix(set, mapNames[compile.Nets]) || strings.HasPrefix(set, mapNames[compile.Pods])
}

// Write changes elements. A packet's lookups can fall on both sides of a transaction. So rows and port tables come before
// anything leads to them, and go only after nothing does.
func (w Writer) Write(c Change) error {
	before, after, now := fence.Content{}, fence.Content{}, Change{fence.Content{}, fence.Content{}}
	split := func(from, other, alone, together fence.Content) {
		for set, elements := range from {
			replaced := map[string]bool{}
			for _, e := range other[set] {
				replaced[e.Key] = true
			}
			for _, e := range elements {
				if leadsToClass(set) || replaced[e.Key] {
					together.Add(set, e)
				} else {
					alone.Add(set, e)
				}
			}
		}
	}
	split(c.Added, c.Removed, before, now.Added)
	split(c.Removed, c.Added, after, now.Removed)
	if !w.NoFrames {
		if err := fence.Write(w.Conn, fence.Frames, now.Added, now.Removed); err != nil {
			return err
		}
	}
	for _, step := range []Change{{Added: before}, now, {Removed: after}} {
		if err := fence.Write(w.Conn, fence.Verdicts, step.Added, step.Removed); err != nil {
			return err
		}
	}
	return nil
}

// Counts returns how many packets have been dropped since the rules were written.
func Counts(conn *nft.Conn) (map[Cause]uint64, error) {
	counts := map[Cause]uint64{}
	for _, id := range []nft.TableID{fence.Verdicts, fence.Frames} {
		packets, err := conn.Packets(id)
		if err != nil {
			return nil, fmt.Errorf("count dropped packets: %w", err)
		}
		for _, cause := range Causes {
			counts[cause] += packets[string(cause)]
		}
	}
	return counts, nil
}

// Owned lists the tables that exist.
func Owned(conn *nft.Conn) ([]kernel.Item, error) {
	verdicts, err := conn.Owned(fence.Verdicts)
	frames, framesErr := conn.Owned(fence.Frames)
	return append(verdicts, frames...), errors.Join(err, framesErr)
}
