package stories

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// dice make a story's choices.
type dice struct{ *rand.Rand }

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func (d dice) size() int {
	size := 1 + d.IntN(oneOf(d, 100, 600, 1500, 5000, 100_000, 1_000_000))
	if d.IntN(200) == 0 && !lab.InVM() {
		return 100 << 20 // more than conntrack can be told at once
	}
	return size
}

// pause is mostly near the second that a permit lasts, or the two between sweeps.
func (d dice) pause() time.Duration {
	return time.Duration(oneOf(d, 0, 400, 900, 1000, 2000)+d.IntN(300)) * time.Millisecond
}

func (d dice) life() (steps []step) {
	for range 2 + d.IntN(5) {
		end := d.IntN(2)
		steps = append(steps, oneOf(d,
			chat(1+d.IntN(60), 1+d.IntN(2000)), chat(30, 64), chat(1, 1), send(end, d.size()), send(end, d.size()), idle(d.pause()),
			lose(oneOf(d, "dropped", "refused"), 1+d.IntN(20_000), d.pause()/2),
			stray(oneOf[int32](d, -1<<30, -1000, 1000, 1<<30)), useBackend(d.IntN(3)), deny(d.IntN(4) == 0)))
	}
	return steps
}

func randomStory(seed uint64) *story {
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	s := &story{name: fmt.Sprint("story ", seed), family: oneOf(d, lab.V4, lab.V6), service: d.IntN(3) > 0}
	s.steps = []step{useBackend(d.IntN(3))}
	if d.IntN(6) == 0 {
		s.steps = append(s.steps, connectUDP)
		for range 2 + d.IntN(4) {
			s.steps = append(s.steps, datagrams(1+d.IntN(40)), oneOf(d, idle(d.pause()), idle(d.pause()), refuseDatagram))
		}
		return s
	}
	for range d.IntN(3) {
		// These leave the client's port free.
		end := oneOf(d, reset(client), reset(server), finish(server, 1+d.IntN(5000)))
		between := oneOf(d, useBackend(d.IntN(3)), deny(true), deny(false))
		s.steps = slices.Concat(s.steps, []step{connect, chat(20, 100)}, d.life(), []step{end, between, idle(d.pause())})
	}
	end := oneOf(d, reset(client), reset(server), finish(client, d.size()), finish(server, d.size()), vanish, cut, idle(d.pause()))
	s.steps = slices.Concat(s.steps, []step{connect}, d.life(), []step{end})
	return s
}

// PlayRandom plays the stories from a seed on, while daemons stop and die and neighbours change.
func (th Theatre) PlayRandom(seed uint64, count, atOnce int) {
	stories := make([]*story, count)
	for i := range stories {
		stories[i] = randomStory(seed + uint64(i))
	}
	d, events := dice{rand.New(rand.NewPCG(seed, 1))}, []string{}
	th.playAll(stories, atOnce, func() {
		time.Sleep(d.pause())
		i := d.IntN(2)
		n, event := th[1].Nodes[i], oneOf(d, "MAC", "stop", "kill", "stop, off and on", "kill, off and on")
		events = append(events, n.Name+": "+event)
		switch {
		case event == "MAC":
			for _, s := range th {
				uplink, err := s.Nodes[i].RouteDevice(s.Nodes[1-i].IP(lab.V4))
				s.Must(err)
				s.Nodes[i].ChangeMAC(uplink)
			}
			return
		case strings.HasPrefix(event, "kill"):
			n.KillDaemon()
		default:
			n.StopDaemon()
		}
		time.Sleep(d.pause())
		if strings.HasSuffix(event, "off and on") {
			n.StartWithoutFastPath()
			n.StopDaemon()
			n.EnableFastPath()
		}
		n.StartDaemon()
		n.WaitFastPath(2)
	})
	th[0].T.Logf("meanwhile: %s", strings.Join(events, "; "))
}
