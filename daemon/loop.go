package daemon

import (
	"context"
	"runtime/debug"
	"time"
)

const (
	// pollEvery is for what sends no notifications: iptables-legacy and files.
	pollEvery = 2 * time.Second
	// auditEvery backs up the notifications.
	auditEvery = time.Minute
	// Failed work is tried again after firstRetry, doubling up to lastRetry.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
	// A pass of trimAfter or more has left much garbage.
	trimAfter = 100 * time.Millisecond
)

func (d *daemon) loop(ctx context.Context) error {
	poll, audit := time.NewTicker(pollEvery), time.NewTicker(auditEvery)
	defer poll.Stop()
	defer audit.Stop()
	retry, trim := time.NewTimer(0), time.NewTimer(time.Second)
	delay, armed := firstRetry, true

	d.failed = everything
	for ctx.Err() == nil {
		var w work
		select {
		case <-ctx.Done():
			continue
		case <-d.queue.wake:
		case <-retry.C:
			w, armed = d.failed, false
			delay = min(2*delay, lastRetry)
		case <-poll.C:
			w = checkFiles | ruleWork(d.firewall.PollLegacy())
			d.reportInterference()
			d.sendEvents(ctx)
		case <-audit.C:
			// FORWARD is left to notifications and the poll, so that an idle
			// daemon runs no command and never takes iptables' lock.
			w = everything &^ checkForward
		case <-trim.C:
			debug.FreeOSMemory()
			continue
		}
		w |= d.queue.take()

		start := time.Now()
		d.busySince.Store(&start)
		err := d.pass(ctx, w)
		d.busySince.Store(nil)
		if err != nil {
			return err
		}
		switch {
		case d.failed == 0:
			delay = firstRetry
		case !armed:
			armed = true
			retry.Reset(delay)
		}
		took := time.Since(start)
		if w != checkFiles {
			d.metrics.passes.Observe(took.Seconds())
		}
		if took >= trimAfter {
			trim.Reset(time.Second)
		}
		// While a large cluster churns, let changes gather and leave the
		// processor to others half of the time.
		select {
		case <-ctx.Done():
		case <-time.After(min(took, 250*time.Millisecond)):
		}
	}
	return nil
}
