package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const floodPort = 9

// A flood is datagrams to each of a pod's addresses, from one port that stays and from ever new ones.
type flood struct {
	rounds  atomic.Int64
	stopped atomic.Bool
	done    chan struct{}
}

func startFlood(from *lab.Host, to []netip.Prefix, pause time.Duration) *flood {
	f := &flood{done: make(chan struct{})}
	from.Lab.T.Cleanup(f.stop)
	go func() {
		defer close(f.done)
		_ = from.Do(func() error {
			steady, err := net.ListenUDP("udp", nil)
			if err != nil {
				return err
			}
			defer steady.Close()
			for ; !f.stopped.Load(); time.Sleep(pause) {
				fresh, err := net.ListenUDP("udp", nil)
				if err != nil {
					return err
				}
				for _, p := range to {
					_, _ = steady.WriteToUDPAddrPort([]byte(lab.Marker), netip.AddrPortFrom(p.Addr(), floodPort))
					_, _ = fresh.WriteToUDPAddrPort([]byte(lab.Marker), netip.AddrPortFrom(p.Addr(), floodPort))
				}
				_ = fresh.Close()
				f.rounds.Add(1)
			}
			return nil
		})
	}()
	return f
}

func (f *flood) stop() {
	f.stopped.Store(true)
	<-f.done
}

// goesOn waits for some more rounds.
func (f *flood) goesOn(l *lab.Lab) {
	l.T.Helper()
	goal := f.rounds.Load() + 50
	l.Eventually("the flood goes on", func() error {
		if f.rounds.Load() < goal {
			return errors.New("it has stalled")
		}
		return nil
	})
}

// floodLog counts a pod's datagrams by their source.
type floodLog struct {
	conn   *net.UDPConn
	mu     sync.Mutex
	counts map[netip.Addr]int
}

// listenForFloods answers too, so that conntrack calls the flows established.
func listenForFloods(h *lab.Host) *floodLog {
	g := &floodLog{counts: map[netip.Addr]int{}}
	h.Must(func() (err error) { g.conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: floodPort}); return err })
	h.Lab.T.Cleanup(func() { _ = g.conn.Close() })
	go func() {
		for data := make([]byte, 64); ; {
			_, from, err := g.conn.ReadFromUDPAddrPort(data)
			if err != nil {
				return
			}
			g.mu.Lock()
			g.counts[from.Addr().Unmap()]++
			g.mu.Unlock()
			_, _ = g.conn.WriteToUDPAddrPort(data[:1], from)
		}
	}()
	return g
}

func (g *floodLog) nothing() error { return g.sources(0) }

func (g *floodLog) sources(want int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.counts) != want {
		return fmt.Errorf("the pod got these datagrams: %v; want some from %d sources", g.counts, want)
	}
	return nil
}

// heir returns a pod that will get these addresses at its ADD.
func (s *policyScene) heir(addrs []netip.Prefix, namespace, role string) *lab.APIPod {
	p := s.schedule(s.n1, withRole(namespace, role))
	p.Runtime.CapabilityArgs["ips"] = addrs
	return p
}

func checkNewPodIsNeverOpen(t *testing.T, s *policyScene) {
	strangers := []*lab.APIPod{s.pod(s.n1, park, "stranger"), s.pod(s.n2, park, "stranger")}
	s.policy(shop, "friends", friendsOnly)
	first := s.pod(s.n1, shop, "server")
	s.agree()
	addrs, mac := first.Addrs, first.Link("eth0").Attrs().HardwareAddr
	s.remove(first)
	// No packet waits for ARP, so the flood is at the port from its first moment.
	for _, h := range []*lab.Host{s.n1.Host, strangers[0].Host} {
		link := map[bool]string{true: "cni0", false: "eth0"}[h == s.n1.Host]
		for _, a := range addrs {
			h.Sh("ip neigh replace %s lladdr %s dev %s nud permanent", a.Addr(), mac, link)
			defer h.Sh("ip neigh del %s dev %s", a.Addr(), link)
		}
	}
	const pause = 200 * time.Microsecond
	floods := []*flood{startFlood(strangers[0].Host, addrs, pause), startFlood(strangers[1].Host, addrs, pause)}

	for _, c := range []struct {
		// last is the namespace of the address's last owner, whom the flood did reach.
		last        string
		down, crash bool
	}{
		{}, {down: true}, {last: park}, {last: shop},
		{last: park, down: true}, {last: shop, down: true}, {last: shop, down: true, crash: true},
	} {
		t.Logf("%+v", c)
		var last *lab.APIPod
		if c.last != "" {
			last = s.heir(addrs, c.last, "open")
			heard := listenForFloods(last.Host)
			last.Launch()
			s.Eventually("the flood reaches an open pod", func() error { return heard.sources(4) })
			floods[0].goesOn(s.Lab)
			_ = heard.conn.Close()
		}
		if c.down {
			s.n1.KillDaemon()
		}
		if c.crash {
			s.crash(last)
		} else if last != nil {
			s.remove(last)
		}

		p := s.heir(addrs, shop, "server")
		heard := listenForFloods(p.Host)
		p.Launch()
		for _, f := range floods {
			f.goesOn(s.Lab)
		}
		// Its node reaches it, as the kubelet must, and it reaches nobody.
		for _, f := range s.Families() {
			_, err := s.n1.TCP(p.IP(f), lab.Port)
			s.Must(err)
			if p.PingWithin(strangers[0].IP(f), 30*time.Millisecond) == nil {
				t.Errorf("the new pod reaches %s", strangers[0].IP(f))
			}
		}
		s.StartDaemons()
		floods[0].goesOn(s.Lab)
		s.Must(heard.nothing())
		s.remove(p)
	}
}

// crash ends a pod with no DEL. Its Pod stays until the test ends.
func (s *policyScene) crash(p *lab.APIPod) {
	port := fastPort(p.Pod)
	p.Destroy()
	s.forget(p)
	s.T.Cleanup(func() { _ = s.API.TryRequest("DELETE", p.Path()+"?gracePeriodSeconds=0", nil, nil) })
	s.Eventually("the pod's port is gone", func() error {
		if p.Node.Link(port) != nil {
			return errors.New("it is there")
		}
		return nil
	})
}

// No Pod here has its addresses in the API before the connection begins.
func checkFirstConnection(_ *testing.T, s *policyScene) {
	s.guard()
	servers, friends := []*lab.APIPod{s.pods[0], s.pods[3]}, []*lab.APIPod{s.pods[1], s.pods[4]}
	s.policy(office, "to-servers", `{podSelector: {}, policyTypes: [Egress],
  egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {role: server}}}]}]}`)
	s.agree()
	for range 3 {
		server, friend := s.schedule(s.n1, withRole(shop, "server")), s.schedule(s.n1, withRole(office, "friend"))
		// A datagram has no second try, so on the pod's own node the rules must be there when ADD returns.
		for _, c := range [][3]*lab.APIPod{{server, friends[0], server}, {friend, friend, servers[0]}} {
			s.Must(c[0].Add())
			for _, f := range s.Families() {
				_, err := c[1].UDP(c[2].IP(f), lab.Port)
				s.Must(err)
			}
		}

		// Another node learns of it from its status, and TCP's retry hides the wait.
		var connecting errgroup.Group
		for _, f := range s.Families() {
			for _, c := range [][2]*lab.APIPod{{friends[1], server}, {friend, servers[1]}} {
				connecting.Go(func() error {
					return c[0].Do(func() error {
						conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(c[1].IP(f), 80).String(), lab.Patience)
						if err == nil {
							err = conn.Close()
						}
						return err
					})
				})
			}
		}
		server.Report()
		friend.Report()
		s.Must(connecting.Wait())
	}
}

func checkPodsStartWithoutDaemon(t *testing.T, s *policyScene) {
	s.guard()
	friend := s.pods[1]
	s.n1.KillDaemon()
	s.pod(s.n1, park, "stranger")
	s.holds("a pod that no policy can select", s.trials())

	t.Log("a stranger gets a friend's address, and none of its rights")
	s.remove(friend)
	heir := s.launch(s.heir(friend.Addrs, park, "stranger"))
	s.agree(func(k trial) bool {
		return k.From == heir.Host && k.To.Addr() == s.pods[0].IP(lab.FamilyOf(k.To.Addr()))
	})
	s.forgeries(heir, s.pods[1]).wantNone()

	t.Log("one that a policy may select waits for the daemon")
	s.pod(s.n1, shop, "server")
	s.pod(s.n1, shop, "other")
	s.n1.StartDaemon()
	s.agree()
}
