package loop

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// Topic says what on the node may have changed. It never says what to do about
// it: the parts work that out from the plan.
type Topic uint32

// The topics.
const (
	// Host is the node's own links, addresses and routes.
	Host Topic = 1 << iota
	// Routes is our tunnels, routes, neighbours and WireGuard peers.
	Routes
	// Rules is our firewall, and Forward iptables' FORWARD chains.
	Rules
	Forward
	// Forwarding is the sysctls of the node, its uplink and its tunnels.
	Forwarding
	// Sysctls is those of any other link.
	Sysctls
	// Pods is the bridge, its ports and the host ports.
	Pods
	// NAT is the host's own rules in iptables' nat tables.
	NAT
	// Silence is raised when a peer begins to fail.
	Silence
	// Poll is raised every two seconds, for what sends no notification.
	Poll

	// routine topics come with every pod, and must not use up the allowance for repairs.
	routine = Sysctls | Pods | NAT
	// periodic topics are raised every minute, to back up the notifications. Forward
	// is not among them, so that an idle daemon never takes iptables' lock.
	periodic = Host | Routes | Rules | Forwarding | Pods
)

// Events is how a Watcher reaches the loop. No method blocks.
type Events struct {
	loop   *Loop
	runner *runner
}

// Wake has the watcher's own part audited at once.
func (e Events) Wake() { e.loop.wake(e.runner) }

// Raise has the parts audited that follow a topic, at a bounded rate.
func (e Events) Raise(t Topic) {
	e.loop.queue.routine.add(t & routine)
	e.loop.queue.repairs.add(t &^ routine)
}

// Go runs watch, which must return when the context of Watch ends. An error ends
// the daemon, which would be blind.
func (e Events) Go(watch func() error) {
	e.loop.tasks.Go(func() {
		if err := watch(); err != nil {
			e.loop.fail(fatal{err})
		}
	})
}

// queue collects topics for the loop.
type queue struct {
	pending          atomic.Uint32
	wake             chan struct{}
	repairs, routine throttle
}

func newQueue() *queue {
	q := &queue{wake: make(chan struct{}, 1)}
	// The delay lets a command such as "ip route flush" finish. The rate bounds
	// a fight with another program.
	q.repairs = throttle{delay: 20 * time.Millisecond, limit: rate.NewLimiter(2, 10), release: q.now}
	q.routine = throttle{delay: 200 * time.Millisecond, limit: rate.NewLimiter(2, 1), release: q.now}
	return q
}

func (q *queue) now(t Topic) {
	q.pending.Or(uint32(t))
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *queue) take() Topic { return Topic(q.pending.Swap(0)) }

type throttle struct {
	delay   time.Duration
	limit   *rate.Limiter
	release func(Topic)

	mu   sync.Mutex
	held Topic
}

func (t *throttle) add(topic Topic) {
	if topic == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held == 0 {
		time.AfterFunc(max(t.delay, t.limit.Reserve().Delay()), func() {
			t.mu.Lock()
			held := t.held
			t.held = 0
			t.mu.Unlock()
			t.release(held)
		})
	}
	t.held |= topic
}
