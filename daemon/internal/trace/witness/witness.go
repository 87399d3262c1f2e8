// Package witness is a node's share of a trace: it sends the packet, and reports where the kernel saw it.
package witness

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
)

type witness struct {
	settings layout.PodSettings
	routing  *rtnl.Conn
	tracer   *nft.Tracer
	// holder has the tables. An error closes a socket, so reading has another.
	holder, reader nft.Conn
	held           []nft.TableID

	// The rest is of the probe that is being watched.
	probe  probe
	log    *log
	legacy [2][]xt.Line
}

// Serve answers requests until in or ctx ends, and leaves nothing behind.
func Serve(ctx context.Context, in io.Reader, out io.Writer) (err error) {
	w := &witness{}
	if w.settings, err = pods.ReadSettings(); err != nil {
		return fmt.Errorf("k3snet has not set this node up: %w", err)
	}
	if w.routing, err = rtnl.Dial(); err != nil {
		return err
	}
	defer w.routing.Close()
	if w.tracer, err = nft.OpenTracer(); err != nil {
		return err
	}
	defer w.tracer.Close()
	defer w.reader.Close()
	defer w.holder.Close()
	defer func() { err = errors.Join(err, w.release()) }()

	requests, ended := make(chan trace.Request), make(chan error, 1)
	go func() {
		for decoder := json.NewDecoder(in); ; {
			var r trace.Request
			if err := decoder.Decode(&r); err != nil {
				ended <- err
				return
			}
			requests <- r
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case err := <-ended:
			if errors.Is(err, io.EOF) {
				return nil
			}
			return fmt.Errorf("reading a request: %w", err)
		case r := <-requests:
			response, err := w.answer(ctx, r)
			if err == nil {
				err = json.NewEncoder(out).Encode(response)
			}
			if err != nil {
				return err
			}
		}
	}
}

func (w *witness) answer(ctx context.Context, r trace.Request) (response trace.Response, err error) {
	switch {
	case r.Do == trace.Watch:
		err = w.watch(ctx, r.Probe)
	case r.Do == trace.Send && w.log != nil:
		response.Sent, err = w.send(ctx)
	case r.Do == trace.Report && w.log != nil:
		response.Visits, err = w.report(ctx)
	default:
		err = fmt.Errorf("the order %.20q is unknown, or comes before one to watch", r.Do)
	}
	return response, err
}

func (w *witness) watch(ctx context.Context, p trace.Probe) (err error) {
	if w.probe, err = check(p); err != nil {
		return err
	}
	if err := w.release(); err != nil {
		return err
	}
	w.log = newLog(w.probe.table())
	for _, f := range inet.Families {
		if w.legacy[f], err = saveLegacy(ctx, f); err != nil {
			return err
		}
	}
	for _, t := range w.probe.lookouts() {
		if err := w.hold(t); err != nil {
			return err
		}
	}
	return nil
}

// saveLegacy reads the counters of iptables-legacy, whose traces go only to a logger that is the host's to choose.
func saveLegacy(ctx context.Context, f inet.Family) ([]xt.Line, error) {
	if len(xt.LegacyTables(f)) == 0 {
		return nil, nil
	}
	return xt.Tool{Flavour: xt.Legacy, Family: f}.Save(ctx)
}

func (w *witness) hold(t nft.Table) error {
	w.held = append(w.held, t.ID)
	if err := w.holder.Hold(t); err != nil {
		return fmt.Errorf("a trace needs nftables with the families inet, bridge and netdev: %w", err)
	}
	return nil
}

func (w *witness) release() (err error) {
	for _, id := range w.held {
		items, failed := w.holder.Owned(id)
		err = errors.Join(err, failed, kernel.Remove(items))
	}
	w.held = nil
	return err
}

// Leftovers is the part that knows the tables of a witness that was killed, on a kernel that does not delete those.
type Leftovers struct{}

// Apply has nothing to do.
func (Leftovers) Apply(context.Context, *plan.Plan, bool) loop.Outcome { return loop.Outcome{} }

// Owned lists them.
func (Leftovers) Owned(context.Context) (items []kernel.Item, _ error) {
	conn := &nft.Conn{}
	defer conn.Close()
	ids, err := conn.Unheld()
	for _, id := range ids {
		if strings.HasPrefix(id.Name, layout.TraceTable) {
			some, failed := conn.Owned(id)
			items, err = append(items, some...), errors.Join(err, failed)
		}
	}
	return items, err
}
