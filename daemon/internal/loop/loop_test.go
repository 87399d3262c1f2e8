package loop

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/pkg/config"
)

// The tests run on synctest's clock, which moves only when all goroutines wait.

// rig is a loop over fake parts, on a node that is ours.
type rig struct {
	*testing.T
	loop   *Loop
	health *status.Health
	source *fake
	done   chan error

	mu    sync.Mutex
	calls []string
	news  []func(*plan.Facts)
}

type fake struct {
	rig    *rig
	name   string
	events Events
	apply  func(ctx context.Context, p *plan.Plan, audit bool) Outcome
	owns   []string
}

func (r *rig) note(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, fmt.Sprintf(format, args...))
}

func (f *fake) Watch(_ context.Context, e Events) error {
	f.events = e
	return nil
}

func (f *fake) Apply(ctx context.Context, p *plan.Plan, audit bool) Outcome {
	if f.name != "" {
		f.rig.note("%s%s", f.name, map[bool]string{true: "!"}[audit])
	}
	if f.apply == nil {
		return Outcome{}
	}
	return f.apply(ctx, p, audit)
}

func (f *fake) Stop() {
	if f.name != "" {
		f.rig.note("-%s", f.name)
	}
}

func (f *fake) Owned(context.Context) (items []kernel.Item, _ error) {
	for _, name := range f.owns {
		items = append(items, kernel.Item{Name: name, Remove: func() error {
			f.rig.note("removed:%s", name)
			return nil
		}})
	}
	return items, nil
}

func (r *rig) part(name string) *fake { return &fake{rig: r, name: name} }

func member(i int) *plan.Node {
	return &plan.Node{
		Name: fmt.Sprint("n", i), Own: &plan.Own{}, Internal: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(i)})},
		PodCIDRs: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.42.%d.0/24", i))},
	}
}

func inRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) { test(&rig{T: t, health: status.NewHealth()}) })
}

// start runs the loop until the test ends, or stop is called.
func (r *rig) start(entries ...Entry) (stop func() error) {
	r.source = r.part("")
	r.source.apply = func(context.Context, *plan.Plan, bool) Outcome {
		r.mu.Lock()
		defer r.mu.Unlock()
		news := r.news
		r.news = nil
		return Outcome{Learn: func(f *plan.Facts) {
			for _, learn := range news {
				learn(f)
			}
		}}
	}
	facts := plan.Facts{
		Config: new(config.Default()), Name: "n1", Nodes: []*plan.Node{member(1)}, Synced: true, Ownership: plan.Ownership{Owner: plan.Ours},
		Host: &plan.Host{Links: []plan.Link{{Index: 2, Name: "eth0", MTU: 1500, Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.1/24")}}}},
	}
	r.loop = New(facts, append([]Entry{{Part: r.source, Always: true}}, entries...), r.health)
	ctx, cancel := context.WithCancel(context.Background())
	r.done = make(chan error, 1)
	go func() { r.done <- r.loop.Run(ctx) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-r.done
	})
	r.Cleanup(func() { _ = stop() })
	synctest.Wait()
	return stop
}

func (r *rig) learn(learn func(*plan.Facts)) {
	r.mu.Lock()
	r.news = append(r.news, learn)
	r.mu.Unlock()
	r.source.events.Wake()
	synctest.Wait()
}

func (r *rig) join(i int) {
	r.learn(func(f *plan.Facts) { f.Nodes = append(slices.Clone(f.Nodes), member(i)) })
}

func (r *rig) takeCalls() string {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	calls := strings.Join(r.calls, " ")
	r.calls = nil
	return calls
}

// want compares the calls since the last look. "!" marks an audit, and "-" a Stop.
func (r *rig) want(calls string) {
	r.Helper()
	if got := r.takeCalls(); got != calls {
		r.Fatalf("calls: %q, want %q", got, calls)
	}
}

func (r *rig) faults() string {
	synctest.Wait()
	return fmt.Sprint(r.health.Conditions.Faults())
}

func TestPartsRunInOrderAndOnlyWithCause(t *testing.T) {
	inRig(t, func(r *rig) {
		rules := r.part("rules")
		stop := r.start(Entry{Part: r.part("slow"), Beside: true}, Entry{Part: rules, On: Rules}, Entry{Part: r.part("routes"), On: Routes})
		r.want("rules! routes! slow!")
		r.join(2)
		r.want("rules routes slow")
		r.learn(func(*plan.Facts) {})
		time.Sleep(30 * time.Second)
		r.want("")

		rules.events.Raise(Routes)
		time.Sleep(time.Second)
		r.want("routes!")
		rules.events.Wake()
		r.want("rules!")
		time.Sleep(30 * time.Second)
		r.want("rules! routes!")

		if err := stop(); err != nil {
			t.Error(err)
		}
		r.want("-slow -rules -routes")
	})
}

func TestBlockedPartHoldsUpNothingAndThenGetsTheLatestPlan(t *testing.T) {
	inRig(t, func(r *rig) {
		slow, release := r.part("slow"), make(chan struct{})
		slow.apply = func(_ context.Context, p *plan.Plan, _ bool) Outcome {
			<-release
			r.note("saw:%d", len(p.Network.Peers))
			return Outcome{}
		}
		r.start(Entry{Part: slow, Beside: true}, Entry{Part: r.part("routes")})
		r.want("routes! slow!")
		r.join(2)
		r.join(3)
		r.want("routes routes")
		time.Sleep(time.Second)
		if stuck := time.Since(r.loop.BusySince()); stuck != time.Second {
			t.Errorf("busy for %v", stuck)
		}
		close(release)
		r.want("saw:0 slow saw:2")
	})
}

func TestExitWaitsForNoLock(t *testing.T) {
	inRig(t, func(r *rig) {
		polite, deaf, release := r.part("polite"), r.part("deaf"), make(chan struct{})
		defer close(release)
		polite.apply = func(ctx context.Context, _ *plan.Plan, _ bool) Outcome { <-ctx.Done(); return Outcome{} }
		deaf.apply = func(context.Context, *plan.Plan, bool) Outcome { <-release; return Outcome{} }
		stop := r.start(Entry{Part: polite, Beside: true}, Entry{Part: deaf, Beside: true})
		r.takeCalls()
		start := time.Now()
		if err := stop(); err != nil || time.Since(start) != exitGrace {
			t.Errorf("%v after %v", err, time.Since(start))
		}
		r.want("-polite")
	})
}

func TestFailureIsToldRetriedAndCostsOnlyItsPart(t *testing.T) {
	inRig(t, func(r *rig) {
		broken, start := r.part("broken"), time.Now()
		var tries []time.Duration
		broken.apply = func(context.Context, *plan.Plan, bool) (o Outcome) {
			var err error
			if tries = append(tries, time.Since(start)); len(tries) < 5 {
				err = errors.New("no room\nat all")
			}
			o.Tried("Tunnels", err, Unready, "Make some")
			return o
		}
		r.start(Entry{Part: broken, Step: plan.Prepare}, Entry{Part: r.part("routes")})
		r.want("broken! routes!")
		if gate := r.loop.Plan().Gate; r.faults() != "[Tunnels: no room; at all. Make some]" || gate.Publish || gate.Ready() {
			t.Errorf("faults %s, gate %+v", r.faults(), gate)
		}
		time.Sleep(10 * time.Second)
		if r.faults() != "[]" || fmt.Sprint(tries) != "[0s 100ms 300ms 700ms 1.5s]" || !r.loop.Plan().Gate.Ready() {
			t.Errorf("faults %s after tries at %v", r.faults(), tries)
		}
	})
}

func TestStepsWaitForTheirParts(t *testing.T) {
	inRig(t, func(r *rig) {
		bridge, publisher, files := r.part(""), r.part(""), r.part("")
		bridged, echoed := make(chan struct{}), make(chan struct{}, 1)
		bridge.apply = func(context.Context, *plan.Plan, bool) Outcome { <-bridged; return Outcome{} }
		publisher.apply = func(_ context.Context, p *plan.Plan, _ bool) Outcome {
			return Outcome{Waiting: !p.Gate.Publish || len(echoed) == 0}
		}
		files.apply = func(_ context.Context, p *plan.Plan, _ bool) Outcome { return Outcome{Waiting: !p.Gate.Open} }
		r.start(Entry{Part: bridge, Step: plan.Prepare, Beside: true},
			Entry{Part: publisher, Step: plan.Publish, Always: true, Beside: true}, Entry{Part: files, Step: plan.Open, Always: true, Beside: true})
		want := func(publish, ready bool) {
			t.Helper()
			synctest.Wait()
			if g := r.loop.Plan().Gate; g.Publish != publish || g.Open != ready || g.Ready() != ready {
				t.Fatalf("gate: %+v", g)
			}
		}
		want(false, false)
		close(bridged)
		want(true, false)
		echoed <- struct{}{}
		publisher.events.Wake()
		want(true, true)
	})
}

func TestConditionsAreJoinedAndDecideNothing(t *testing.T) {
	inRig(t, func(r *rig) {
		failing := func(text string) *fake {
			f := r.part("")
			f.apply = func(context.Context, *plan.Plan, bool) (o Outcome) {
				o.Found("PodNetwork", errors.New(text), Degraded, "")
				return o
			}
			return f
		}
		healthy := r.part("")
		healthy.apply = func(context.Context, *plan.Plan, bool) Outcome { return Outcome{Checks: []Check{{Name: "PodNetwork"}}} }
		r.health.Conditions.Set(status.Condition{Name: "Stray", Message: "set by nobody's check", Unready: true})
		r.start(Entry{Part: failing("leases"), Step: plan.Prepare}, Entry{Part: failing("ports")}, Entry{Part: healthy})
		if got := r.faults(); got != "[Stray: set by nobody's check PodNetwork: leases; ports]" || !r.loop.Plan().Gate.Ready() {
			t.Errorf("faults %s, gate %+v", got, r.loop.Plan().Gate)
		}
	})
}

func TestRollbackStopsThePartsBeforeTheNodeIsIdle(t *testing.T) {
	inRig(t, func(r *rig) {
		slow, routes, release := r.part("slow"), r.part("routes"), make(chan struct{})
		slow.apply = func(context.Context, *plan.Plan, bool) Outcome { <-release; return Outcome{} }
		routes.apply = func(context.Context, *plan.Plan, bool) (o Outcome) {
			o.Found("Routes", errors.New("refused"), Degraded, "")
			return o
		}
		r.start(Entry{Part: routes}, Entry{Part: slow, Beside: true})
		r.takeCalls()
		r.learn(func(f *plan.Facts) { f.Ownership.Owner = plan.HandedBack })
		r.want("-routes")
		if r.loop.Plan().Progress.Idle || r.faults() != "[]" {
			t.Fatalf("idle while a part writes, or faults stay: %s", r.faults())
		}
		close(release)
		r.want("-slow")
		if !r.loop.Plan().Progress.Idle {
			t.Fatal("not idle")
		}
		r.learn(func(f *plan.Facts) { f.Ownership.Owner = plan.Ours })
		r.want("routes! slow!")
	})
}

func TestFightIsBounded(t *testing.T) {
	inRig(t, func(r *rig) {
		rules := r.part("rules")
		rules.apply = func(context.Context, *plan.Plan, bool) Outcome {
			rules.events.Raise(Rules)
			return Outcome{Repaired: []string{"firewall"}}
		}
		r.start(Entry{Part: rules, On: Rules})
		time.Sleep(20 * time.Second)
		if audits := r.health.Repairs.Counts()["firewall"]; audits < 40 || audits > 52 || len(r.health.Repairs.Fights()) != 1 {
			t.Errorf("%d audits in 20 s; fights: %v", audits, r.health.Repairs.Fights())
		}
	})
}

func TestFeatureThatIsOffOnlyRemovesWhatItLeft(t *testing.T) {
	inRig(t, func(r *rig) {
		on, off := r.part("on"), r.part("off")
		on.owns, off.owns = []string{"a", "b"}, []string{"c"}
		entries := []Entry{Feature(true, "On", Entry{Part: on}), Feature(false, "Off", Entry{Part: off, On: Host})}
		r.start(entries...)
		r.want("on! removed:c")
		r.join(2)
		time.Sleep(2 * time.Minute)
		r.want("on")
		if items, err := Owned(t.Context(), entries); err != nil || !slices.Equal(kernel.Names(items), []string{"c", "a", "b"}) {
			t.Errorf("owned: %v, %v", kernel.Names(items), err)
		}
		if conditions := r.health.Conditions.List(); len(conditions) > 0 {
			t.Errorf("conditions: %v", conditions)
		}
	})
}

func TestFatalErrorsEndTheLoop(t *testing.T) {
	cause := errors.New("blind")
	inRig(t, func(r *rig) {
		watcher := r.part("watcher")
		stop := r.start(Entry{Part: watcher})
		watcher.events.Go(func() error { return cause })
		r.want("watcher! -watcher")
		if err := stop(); !errors.Is(err, cause) {
			t.Error(err)
		}
	})
	inRig(t, func(r *rig) {
		first := r.part("first")
		first.apply = func(context.Context, *plan.Plan, bool) Outcome { return Outcome{Fatal: cause} }
		stop := r.start(Entry{Part: first}, Entry{Part: r.part("second")})
		r.want("first! -first -second")
		if err := stop(); !errors.Is(err, cause) {
			t.Error(err)
		}
	})
}
