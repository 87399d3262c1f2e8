package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/layout"
)

// story is a node whose facts change, one plan after another.
type story struct {
	*testing.T
	Facts
	planner Planner
}

func newStory(t *testing.T) *story {
	s := &story{T: t, Facts: node(5, "vxlan", "192.168.1.5/24")}
	s.Files = &Files{CallsUs: true}
	return s
}

// openedEarlier gives the node the node.json of an earlier daemon.
func (s *story) openedEarlier() *story {
	s.Files.Settings = layout.PodSettings{Ready: true, Bridge: "old0", PodCIDRs: self(s.Facts).PodCIDRs}
	return s
}

// finish has the parts of these steps applied in the present term.
func (s *story) finish(steps ...Step) {
	if term := s.Last.Network.Term; term != s.Progress.Term {
		s.Progress = Progress{Term: term}
	}
	for _, step := range steps {
		s.Progress.Done[step] = true
	}
}

// want makes a plan and compares its gate, in words. It writes node.json as told.
func (s *story) want(words string) {
	s.Helper()
	s.Last = s.planner.Make(s.Facts)
	g := s.Last.Gate
	var got []string
	for word, applies := range map[string]bool{
		"publish": g.Publish, "open": g.Open, "ready": g.Ready(),
		"pods-start": g.Settings != nil && g.Settings.Ready, "pods-wait": g.Settings != nil && !g.Settings.Ready,
	} {
		if applies {
			got = append(got, word)
		}
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(strings.Fields(words)))) {
		s.Fatalf("the gate says %q, want %q", got, words)
	}
	if g.Settings != nil {
		s.Files = &Files{CallsUs: s.Files.CallsUs, Settings: *g.Settings}
	}
}

func (s *story) serve() *story {
	s.Helper()
	s.Last = s.planner.Make(s.Facts)
	s.finish(Prepare, Publish, Open)
	s.want("publish open pods-start ready")
	return s
}

func (s *story) renumber() {
	n := *self(s.Facts)
	n.PodCIDRs = prefixes("10.42.99.0/24")
	s.Nodes = []*Node{&n}
}

func (s *story) loseClaim() {
	elder := published(s, node(2, "vxlan", "192.168.1.2/24"))
	elder.PodCIDRs = self(s.Facts).PodCIDRs
	s.Facts = among(s.Facts, elder)
}

func TestNodeOpensStepByStep(t *testing.T) {
	s := newStory(t)
	s.want("")
	s.finish(Prepare)
	s.Progress.Obstacles[Prepare] = []string{"Tunnels: no VXLAN"}
	s.want("pods-wait")
	if reason := s.Files.Settings.Reason; reason != "Tunnels: no VXLAN" {
		t.Errorf("the plugin is told %q", reason)
	}
	if s.Files.Settings.WasReady {
		t.Error("STATUS would succeed on a node that has never been open")
	}
	s.Progress.Obstacles[Prepare] = nil
	s.want("publish")
	s.finish(Publish)
	s.want("publish open pods-start")
	s.finish(Open)
	s.want("publish open pods-start ready")

	// A later fault is told, and closes nothing.
	s.Progress.Obstacles[Prepare] = []string{"Routes: no memory"}
	s.want("publish open pods-start")
}

func TestEarlierDaemonsWorkStandsWhileTheAPIIsAway(t *testing.T) {
	s := newStory(t).openedEarlier()
	s.Synced, s.Ownership = false, Ownership{}
	s.Progress.Obstacles[Prepare] = []string{"NodeList: no answer"}
	s.want("")
	s.Synced, s.Ownership.Owner, s.Progress = true, Ours, Progress{}
	s.want("pods-start")
	if bridge := s.Files.Settings.Bridge; bridge != "cni0" {
		t.Errorf("ADD would go back to bridge %s", bridge)
	}
}

func TestNoPodStartsInARangeThatIsWrongOrInDoubt(t *testing.T) {
	for name, harm := range map[string]func(*story){"renumbered": (*story).renumber, "claim lost": (*story).loseClaim} {
		for _, uplink := range []bool{true, false} {
			for _, running := range []bool{true, false} {
				t.Run(fmt.Sprintf("%s, uplink %t, daemon running %t", name, uplink, running), func(t *testing.T) {
					s := newStory(t).openedEarlier()
					if running {
						s.serve()
						s.Progress.Obstacles[Prepare] = []string{"told by a part"}
					}
					harm(s)
					if !uplink {
						s.Host = &Host{}
					}
					s.want("pods-wait")
					s.Progress.Obstacles[Prepare], s.Host = []string{"Uplink: gone"}, &Host{}
					s.want("pods-wait")
					if !s.Files.Settings.WasReady {
						t.Error("STATUS would fail, and the running pods be evicted")
					}
				})
			}
		}
	}
}

func TestNewRangeIsPublishedBeforePodsStartInIt(t *testing.T) {
	s := newStory(t).serve()
	s.renumber()
	s.want("pods-wait")
	s.finish(Prepare)
	s.want("publish")
	s.finish(Publish, Open)
	s.want("publish open pods-start ready")
}

func TestNetworkOutlivesItsNodeAndItsUplink(t *testing.T) {
	s := newStory(t).serve()
	host, nodes := s.Host, s.Nodes
	s.Host = &Host{}
	s.want("publish open pods-start ready")
	s.Host, s.Nodes = host, []*Node{published(t, node(2, "vxlan", "192.168.1.2/24"))}
	s.want("pods-wait ready")
	if n := s.Last.Network; n == nil || len(n.Peers) != 1 || s.Last.Withheld == nil {
		t.Fatalf("without its Node: %+v", s.Last)
	}
	s.Nodes = nodes
	s.want("publish open pods-start ready")
}

func TestFlannelsNodeIsLeftAlone(t *testing.T) {
	for owner, want := range map[Owner]string{Flannels: "ready", Contested: "", HandedBack: "ready"} {
		s := newStory(t).openedEarlier()
		s.Files.CallsUs, s.Ownership.Owner = false, owner
		s.renumber()
		if s.want(want); s.Last.Network != nil {
			t.Errorf("owner %d: there is a network to write", owner)
		}
	}
}

func TestRefusedSettingsLeaveNoFile(t *testing.T) {
	s := newStory(t)
	s.Config.Node.PodCIDRs, s.Ownership = prefixes("10.99.0.0/24"), Ownership{}
	s.Progress.Obstacles[Prepare] = []string{"PodCIDR: the configuration does not fit this node"}
	s.want("")
}
