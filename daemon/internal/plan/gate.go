package plan

import (
	"errors"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/layout"
)

// Gate says whether pods may start, and what the node tells others of that.
type Gate struct {
	// Publish is set while the Node should carry the network's offer.
	Publish bool
	// Open is set while the runtime should have our conflist. It is not taken
	// away again: later faults are told through Settings and health.
	Open bool
	// Settings is what node.json should hold. Nil leaves the file as it is.
	Settings *layout.PodSettings

	// Published and Served stay set for the rest of the term, once the offer has
	// been published and once the node has been open.
	Published, Served bool
	// Started is set once there is nothing for a rollout or for systemd to wait for.
	Started bool
	// Obstacles keep the node's pods from working, or a rollout from going on.
	Obstacles []string
}

// Ready reports whether the node can serve pods.
func (g Gate) Ready() bool { return g.Started && len(g.Obstacles) == 0 }

// decide is the one place that opens or closes the node for pods. Peers hear of
// a node only when it can take their traffic, and pods start only when the peers
// have heard.
func decide(f Facts, p *Plan) Gate {
	n, progress, owner := p.Network, f.Progress, f.Ownership.Owner
	g := Gate{Obstacles: slices.Concat(progress.Obstacles[:]...)}
	if n != nil {
		if last := f.Last.Network; last != nil && last.Term == n.Term {
			g.Published, g.Served = f.Last.Gate.Published, f.Last.Gate.Served
		}
		stands := func(s Step) bool {
			return progress.Term == n.Term && progress.Done[s] && len(progress.Obstacles[s]) == 0
		}
		holdsRange := p.Withheld == nil && slices.Equal(n.PodCIDRs, p.podCIDRs)

		g.Publish = holdsRange && (g.Published || stands(Prepare))
		g.Published = g.Published || g.Publish && stands(Publish)
		g.Open = holdsRange && (g.Served || stands(Prepare) && g.Published && stands(Publish))
		g.Served = g.Served || g.Open && stands(Open)
	}
	if f.OnTrial && g.Served && len(g.Obstacles) == 0 {
		g.Obstacles = []string{"starting: checking that the node reaches its peers as it did with its earlier settings and version"}
	}
	g.Started = g.Served || owner == Flannels || owner == HandedBack
	g.Settings = decideSettings(f, p, g.Open)
	return g
}

func decideSettings(f Facts, p *Plan, open bool) *layout.PodSettings {
	if open {
		return &p.Network.Pods
	}
	owner := f.Ownership.Owner
	flannelStartsPods := owner == HandedBack || (owner == Flannels || owner == Contested) && !p.Files.CallsUs
	if f.Files == nil || flannelStartsPods {
		return nil
	}

	// What an earlier daemon opened stays open, so that pods start while the API
	// is away. That ends as soon as its range is known to be wrong or in doubt.
	stored := p.Files.Settings
	renumbered := p.podCIDRs != nil && !slices.Equal(stored.PodCIDRs, p.podCIDRs)
	current := p.Network != nil && slices.Equal(p.Network.PodCIDRs, p.podCIDRs)
	stillOpen := stored.Ready && p.Withheld == nil && !renumbered
	if stillOpen && !current {
		return nil
	}
	// A daemon that is about to refuse its settings leaves a closed node as it is.
	if !stored.Ready && p.Network == nil && errors.Is(p.Withheld, ErrMisconfigured) {
		return nil
	}
	settings := stored
	if current {
		// The bridge has these already, and ADD must not change it back.
		settings = p.Network.Pods
	}
	if stillOpen {
		return &settings
	}

	settings.WasReady = stored.Ready || stored.WasReady
	obstacles := f.Progress.Obstacles
	settings.Ready, settings.Reason = false, strings.Join(slices.Concat(obstacles[Prepare], obstacles[Publish]), "; ")
	if settings.Reason != "" {
		return &settings
	}
	if !stored.Ready {
		return nil // the plugin waits as it is, and there is nothing to tell it
	}
	settings.Reason = "the daemon is setting the node up for its present podCIDRs"
	return &settings
}
