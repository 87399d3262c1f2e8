package bgp

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/tcpsign"
	"k3snet.io/k3snet/pkg/config"
)

const (
	port = 179
	// patience is for connecting, for the router's OPEN, and for a write.
	patience              = 5 * time.Second
	firstRetry, lastRetry = 250 * time.Millisecond, 10 * time.Second
)

// errDismissed ends a session whose routes must go at once. Any other end leaves them for a restart.
var errDismissed = errors.New("the router is no longer a peer")

// A session keeps one router told. It only ever connects outwards.
type session struct {
	cfg    config.BGP
	router plan.Router
	plan   atomic.Pointer[plan.BGP]
	// replanned has room for one notice.
	replanned chan struct{}
	end       context.CancelCauseFunc
	changed   func()

	mu    sync.Mutex
	state state
}

// state is zero until the first attempt has ended, or succeeded.
type state struct {
	established, graceful bool
	since                 time.Time
	local                 netip.Addr
	announced             []netip.Prefix
	failure               error
}

func (s *session) set(next state) {
	s.mu.Lock()
	if next.since = s.state.since; next.established != s.state.established || next.since.IsZero() {
		next.since = time.Now()
	}
	s.state = next
	s.mu.Unlock()
	s.changed()
}

func (s *session) get() state {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

func (s *session) run(ctx context.Context) {
	restarted := true
	for retry := firstRetry; ; retry = min(2*retry, lastRetry) {
		c := &connection{session: s, sent: map[netip.Prefix]netip.Addr{}}
		err := c.serve(ctx, restarted)
		if ctx.Err() != nil {
			return
		}
		if last := s.get(); last.established {
			restarted = false
			if time.Since(last.since) > lastRetry {
				retry = firstRetry
			}
		}
		s.set(state{failure: c.diagnose(ctx, err), local: c.local})
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry/2 + rand.N(retry/2)):
		}
	}
}

// A connection is one attempt at a session.
type connection struct {
	*session
	conn   net.Conn
	local  netip.Addr
	signed bool
	opened bool
	terms  terms
	// offered are the families in our OPEN, and sent has the next hop of each range that the router has been given.
	offered inet.Pair
	sent    map[netip.Prefix]netip.Addr
}

func (c *connection) send(messages ...*bgp.BGPMessage) error {
	for _, m := range messages {
		data, err := m.Serialize()
		if err == nil {
			_ = c.conn.SetWriteDeadline(time.Now().Add(patience))
			_, err = c.conn.Write(data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// serve returns when the session has failed or ctx has ended.
func (c *connection) serve(ctx context.Context, restarted bool) error {
	password, err := readPassword(c.cfg.PasswordFile)
	if err != nil {
		return err
	}
	c.signed = password != ""
	dialer := net.Dialer{Timeout: patience, Control: tcpsign.Control(c.router.Address, password)}
	if c.conn, err = dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(c.router.Address, port).String()); err != nil {
		return err
	}
	defer c.conn.Close()
	c.local = c.conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()

	in := bufio.NewReader(c.conn)
	if err = c.shakeHands(in, restarted); err == nil {
		err = c.keep(ctx, in)
	}
	if fault, ours := errors.AsType[*bgp.MessageError](err); ours {
		_ = c.send(bgp.NewBGPNotificationMessage(fault.TypeCode, fault.SubTypeCode, fault.Data))
	} else if errors.Is(context.Cause(ctx), errDismissed) {
		_ = c.send(bgp.NewBGPNotificationMessage(bgp.BGP_ERROR_CEASE, bgp.BGP_ERROR_SUB_PEER_DECONFIGURED, nil))
	}
	return err
}

// receive turns a NOTIFICATION into an error. With no patience it waits for ever.
func (c *connection) receive(in *bufio.Reader, patience time.Duration) (*bgp.BGPMessage, error) {
	var deadline time.Time
	if patience > 0 {
		deadline = time.Now().Add(patience)
	}
	_ = c.conn.SetReadDeadline(deadline)
	m, err := read(in)
	if err != nil {
		return nil, err
	}
	if n, ok := m.Body.(*bgp.BGPNotification); ok {
		return nil, notified{n}
	}
	return m, nil
}

func (c *connection) shakeHands(in *bufio.Reader, restarted bool) error {
	c.offered = c.plan.Load().NextHops(c.local)
	id := c.offered[inet.IPv4]
	if !id.IsValid() {
		sum := sha256.Sum256(append(c.offered[inet.IPv6].AsSlice(), c.local.AsSlice()...))
		id = netip.AddrFrom4([4]byte{10, sum[0], sum[1], sum[2]})
	}
	hello, err := open(c.cfg, id, c.offered, restarted)
	if err == nil {
		err = c.send(hello)
	}
	for _, due := range []uint8{bgp.BGP_MSG_OPEN, bgp.BGP_MSG_KEEPALIVE} {
		var m *bgp.BGPMessage
		if err == nil {
			m, err = c.receive(in, 4*patience)
		}
		if err != nil {
			return err
		}
		if m.Header.Type != due {
			return bgp.NewMessageError(bgp.BGP_ERROR_FSM_ERROR, 0, nil, "the router's messages are out of order")
		}
		if theirs, ok := m.Body.(*bgp.BGPOpen); ok {
			err = c.accept(theirs, id)
		}
	}
	return nil
}

func (c *connection) accept(theirs *bgp.BGPOpen, id netip.Addr) error {
	c.opened, c.terms = true, termsOf(theirs)
	asn, err := bgp.ValidateOpenMsg(theirs, 0, c.cfg.ASN, id)
	switch {
	case err != nil:
		return err
	case asn != c.router.Peer.ASN:
		return wrongASN(asn, c.router.Peer.ASN)
	}
	return c.send(bgp.NewBGPKeepAliveMessage())
}

// keep follows the plan in a session that is established.
func (c *connection) keep(ctx context.Context, in *bufio.Reader) error {
	hold := min(c.cfg.HoldTime, c.terms.holdTime)
	failed, refresh := make(chan error, 1), make(chan struct{}, 1)
	go func() {
		for {
			m, err := c.receive(in, hold)
			if err != nil {
				failed <- err
				return
			}
			if m.Header.Type == bgp.BGP_MSG_ROUTE_REFRESH {
				notify(refresh)
			}
		}
	}()
	// The routers drop what they have kept from before a restart only at the end of the list.
	err := c.tell(false)
	for _, hop := range c.offered.List() {
		if f := inet.FamilyOf(hop); err == nil && c.terms.families[f] {
			err = c.send(bgp.NewEndOfRib(families[f]))
		}
	}
	for keepAlive := time.Tick(hold / 3); err == nil; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case err = <-failed:
		case <-keepAlive:
			err = c.send(bgp.NewBGPKeepAliveMessage())
		case <-c.replanned:
			err = c.tell(false)
		case <-refresh:
			err = c.tell(true)
		}
	}
	return err
}

func notify(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// tell sends what has changed, or with again all.
func (c *connection) tell(again bool) error {
	p := c.plan.Load()
	hops, want := p.NextHops(c.local), map[netip.Prefix]netip.Addr{}
	var messages []*bgp.BGPMessage
	for _, r := range p.Ranges {
		f := inet.FamilyOf(r.Addr())
		if !c.terms.families[f] || !hops[f].IsValid() {
			continue
		}
		if !c.offered[f].IsValid() {
			return errNewFamily
		}
		if want[r] = hops[f]; again || c.sent[r] != hops[f] {
			messages = append(messages, announcement(c.cfg, c.router.Peer.ASN == c.cfg.ASN, c.terms, r, hops[f], c.local.WithZone("")))
		}
	}
	for r := range c.sent {
		if !want[r].IsValid() {
			messages = append(messages, withdrawal(r))
		}
	}
	if err := c.send(messages...); err != nil {
		return err
	}
	c.sent = want
	c.set(state{established: true, graceful: c.terms.graceful, local: c.local, announced: slices.SortedFunc(maps.Keys(want), netip.Prefix.Compare)})
	return nil
}

// errNewFamily ends a connection, since families are agreed on only at its start.
var errNewFamily = errors.New("the node has got an address of another IP family, so the session starts again")
