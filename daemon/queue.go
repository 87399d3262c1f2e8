package daemon

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// work says which parts of the node may be out of date. It never says what to
// do about it: a pass works that out from the plan.
type work uint32

const (
	replan work = 1 << iota
	readHost
	checkRoutes
	checkRules
	checkForward
	checkSysctls
	checkPods
	checkFiles
	reportPeers

	everything = reportPeers<<1 - 1
)

// queue collects work for the loop.
type queue struct {
	pending atomic.Uint32
	wake    chan struct{}
	// Pods come and go all the time, and must not use up the allowance for
	// repairs.
	repairs, pods throttle
}

func newQueue() *queue {
	q := &queue{wake: make(chan struct{}, 1)}
	// The delay lets a command such as "ip route flush" finish. The rate bounds
	// a fight with another program.
	q.repairs = throttle{delay: 20 * time.Millisecond, limit: rate.NewLimiter(2, 10), release: q.now}
	q.pods = throttle{delay: 200 * time.Millisecond, limit: rate.NewLimiter(2, 1), release: q.now}
	return q
}

func (q *queue) now(w work) {
	q.pending.Or(uint32(w))
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// repair queues work that a notification from the kernel calls for.
func (q *queue) repair(w work) {
	const routine = checkPods | checkSysctls
	q.pods.add(w & routine)
	q.repairs.add(w &^ routine)
}

// pacePods spaces the looks at the pods by what the last one took. On a full
// node, listing the links holds the kernel's lock that every ADD needs.
func (q *queue) pacePods(took time.Duration) {
	q.pods.limit.SetLimit(rate.Every(min(max(50*took, 500*time.Millisecond), 5*time.Second)))
}

func (q *queue) take() work { return work(q.pending.Swap(0)) }

type throttle struct {
	delay   time.Duration
	limit   *rate.Limiter
	release func(work)

	mu   sync.Mutex
	held work
}

func (t *throttle) add(w work) {
	if w == 0 {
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
	t.held |= w
}
