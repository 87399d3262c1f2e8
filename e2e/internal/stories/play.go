// Package stories plays the same connections with and without the fast path, and
// compares what the applications see and what conntrack keeps.
package stories

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A story is the life of one source port. It is played with and without the fast
// path, and after each step the applications and conntrack must say the same.
type story struct {
	name    string
	port    uint16
	family  lab.Family
	service bool
	steps   []step
}

// Theatre has the two stages: the kernel's, then the fast path's.
type Theatre [2]*stage

// New takes two labs of two dual-stack nodes each, whose daemons have not started.
func New(kernel, fast *lab.Lab) Theatre {
	return Theatre{newStage(kernel, false), newStage(fast, true)}
}

// agreeWithin is less than conntrack's shortest timeout, after which any two would agree.
const agreeWithin = 8 * time.Second

func (th Theatre) play(s *story) error {
	kernel, fast := &actor{stage: th[0], story: s}, &actor{stage: th[1], story: s}
	defer kernel.close()
	defer fast.close()
	told := fmt.Sprintf("%s (%v, port %d, through a Service: %t)", s.name, s.family, s.port, s.service)
	for _, st := range s.steps {
		told += "\n\t" + st.name
		var errs [2]error
		var both sync.WaitGroup
		for i, a := range []*actor{kernel, fast} {
			both.Go(func() {
				if errs[i] = st.do(a); errs[i] == nil {
					errs[i] = a.settle()
				}
			})
		}
		if both.Wait(); errs != [2]error{} {
			return fmt.Errorf("%s\nthe kernel's path: %w\nthe fast path: %w", told, errs[0], errs[1])
		}
		for end, stream := time.Now().Add(agreeWithin), kernel.stream && fast.stream; ; time.Sleep(100 * time.Millisecond) {
			want, have := kernel.observe(stream), fast.observe(stream)
			if have == want {
				break
			} else if time.Now().After(end) {
				return fmt.Errorf("%s\nthe kernel's path: %s\nthe fast path: %s", told, want, have)
			}
		}
	}
	return nil
}

// calm is the least time between two disturbances. An emulated daemon takes many
// seconds to start, and the stories must not be over before it has.
func calm() time.Duration {
	if lab.InVM() {
		return 20 * time.Second
	}
	return 2 * time.Second
}

// playAll plays the stories, and calls meanwhile until they are over.
func (th Theatre) playAll(stories []*story, atOnce int, meanwhile func()) {
	t := th[0].T
	errs, over := make([]error, len(stories)), make(chan struct{})
	go func() {
		var g errgroup.Group
		g.SetLimit(atOnce)
		for i, s := range stories {
			s.port = uint16(10000 + i)
			g.Go(func() error { errs[i] = th.play(s); return nil })
		}
		_ = g.Wait()
		close(over)
	}()
	for playing := true; playing; {
		select {
		case <-over:
			playing = false
		case <-time.After(calm()):
			meanwhile()
		}
	}
	if errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil }); len(errs) > 0 {
		t.Errorf("%d of %d stories differ. The first:\n%v", len(errs), len(stories), errors.Join(errs[:min(5, len(errs))]...))
	}
	if want, have := th[0].invalid(), th[1].invalid(); !slices.Equal(have, want) {
		only := func(these, others []string) []string {
			return slices.DeleteFunc(slices.Clone(these), func(s string) bool { return slices.Contains(others, s) })
		}
		t.Errorf("conntrack found packets invalid only on the kernel's path: %v; only on the fast path: %v", only(want, have), only(have, want))
	}
	kernel, fast := th[0].forwarded(), th[1].forwarded()
	t.Logf("%d stories: netfilter saw %d packets on the kernel's path, and %d on the fast path", len(stories), kernel, fast)
	if fast > kernel*19/20 {
		t.Errorf("the fast path has hardly been used")
	}
}

// PlayHardest plays the stories in which it matters most that conntrack has kept its place.
func (th Theatre) PlayHardest() {
	busy := []step{useBackend(0), connect, chat(30, 100), chat(1, 600), chat(4, 1<<20)}
	pause := idle(1100 * time.Millisecond)
	var stories []*story
	for name, steps := range map[string][]step{
		"another backend after a RST": {reset(client), useBackend(1), pause, connect, chat(1, 1)},
		"a deny rule after a RST":     {reset(client), deny(true), pause, connect},
		"a backend that vanishes":     {vanish},
		"a connection that is cut":    {cut},
		"stray RSTs":                  {stray(-1000), chat(30, 1), stray(1 << 30), chat(30, 1), stray(1000), chat(1, 1)},
		"many windows":                {send(client, 200<<20), send(server, 200<<20), reset(server)},
	} {
		for _, f := range th[0].Families() {
			stories = append(stories, &story{name: name, family: f, service: true, steps: slices.Concat(busy, steps)})
		}
	}
	// The last datagrams come after two seconds, under a permit from before.
	stories = append(stories, &story{name: "a UDP stream", family: lab.V4, steps: []step{
		connectUDP, datagrams(1), idle(1600 * time.Millisecond), datagrams(20), idle(550 * time.Millisecond), datagrams(1),
	}})
	th.playAll(stories, len(stories), func() {})
}
