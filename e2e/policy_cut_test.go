package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/oracle"
)

// A talk is a connection on which one end keeps sending and the other only listens.
type talk struct {
	name        string
	packet      oracle.Packet
	serverTalks bool
	heard       atomic.Int64
	ends        [2]net.Conn
}

// startTalk has the client call dst, which leads to the server.
func (s *policyScene) startTalk(client, server *lab.Host, dst netip.Addr, protocol corev1.Protocol, serverTalks bool) *talk {
	s.T.Helper()
	s.made++
	own, network := server.IP(lab.FamilyOf(dst)), strings.ToLower(string(protocol))
	port := uint16(10000 + s.made)
	k := &talk{
		name:        fmt.Sprintf("%s to %s by %s, the server talks: %t", client.Name, dst, protocol, serverTalks),
		packet:      oracle.Packet{From: s.sourceFor(client, dst), To: own, Protocol: protocol, Port: int32(port)},
		serverTalks: serverTalks,
	}
	address := netip.AddrPortFrom(own, port)
	var listener net.Listener
	var err error
	if protocol == corev1.ProtocolTCP {
		server.Must(func() error { listener, err = net.Listen(network, address.String()); return err })
		defer listener.Close()
	}
	k.ends[0], err = client.Dial(network, netip.AddrPortFrom(dst, port).String())
	s.Must(err)
	server.Must(func() error {
		if listener != nil {
			k.ends[1], err = listener.Accept()
		} else {
			k.ends[1], err = net.DialUDP(network, net.UDPAddrFromAddrPort(address), k.ends[0].LocalAddr().(*net.UDPAddr))
		}
		return err
	})
	s.T.Cleanup(k.end)
	for i, from := range k.ends {
		_ = k.ends[1-i].SetReadDeadline(time.Now().Add(lab.Patience))
		_, sent := from.Write([]byte{0})
		_, err := k.ends[1-i].Read([]byte{0})
		s.Must(errors.Join(sent, err, k.ends[1-i].SetReadDeadline(time.Time{})))
	}
	speaker, hearer := k.ends[0], k.ends[1]
	if serverTalks {
		speaker, hearer = hearer, speaker
	}
	go func() {
		for err := error(nil); !errors.Is(err, net.ErrClosed); time.Sleep(20 * time.Millisecond) {
			_, err = speaker.Write([]byte{0})
		}
	}()
	go func() {
		for data := make([]byte, 64); ; k.heard.Add(1) {
			if _, err := hearer.Read(data); err != nil {
				return
			}
		}
	}()
	return k
}

func (k *talk) end() {
	for _, conn := range k.ends {
		if tcp, ok := conn.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		_ = conn.Close()
	}
}

func (s *policyScene) allows(p oracle.Packet) bool {
	return s.world.Egress(p).Allowed && s.world.Ingress(p).Allowed
}

// wantCut waits until the talks that the oracle now denies are silent for as long as each of the others takes to be heard 25 times.
func (s *policyScene) wantCut(talks []*talk) {
	s.T.Helper()
	var keepers, losers []*talk
	for _, k := range talks {
		back := oracle.Packet{From: k.packet.To, To: k.packet.From, Protocol: k.packet.Protocol}
		// A UDP server's datagram is a call of its own, if it may make one.
		if callsBack := k.serverTalks && back.Protocol == corev1.ProtocolUDP && s.allows(back); s.allows(k.packet) {
			keepers = append(keepers, k)
		} else if !callsBack {
			losers = append(losers, k)
		}
	}
	if len(keepers) == 0 || len(losers) == 0 {
		s.T.Fatalf("%d talks are to go on, and %d to end", len(keepers), len(losers))
	}
	s.Eventually("the losers are cut", func() (err error) {
		for _, k := range talks {
			k.heard.Store(0)
		}
		s.Eventually("the others go on", func() error {
			if i := slices.IndexFunc(keepers, func(k *talk) bool { return k.heard.Load() < 25 }); i >= 0 {
				return fmt.Errorf("%s: silent", keepers[i].name)
			}
			return nil
		})
		for _, k := range losers {
			if k.heard.Load() > 0 {
				err = errors.Join(err, fmt.Errorf("%s: still heard", k.name))
			}
		}
		return err
	})
}

func checkLosersAreCut(t *testing.T, s *policyScene) {
	const ingressOnly = `{podSelector: {matchLabels: {role: server}},
  ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {role: friend}}}]}]}`
	server := s.pod(s.n1, shop, "server")
	clients := []*lab.APIPod{
		s.pod(s.n1, park, "friend"), s.pod(s.n2, park, "friend"), s.pod(s.n1, office, "friend"), s.pod(s.n2, office, "friend"),
	}
	officeIs := func(role string) func() {
		return func() {
			s.setRole(clients[2], role)
			s.setRole(clients[3], role)
		}
	}
	for _, c := range []struct {
		name, before string
		change       func()
	}{
		{"the first policy", "", func() { officeIs("stranger")(); s.policy(shop, "friends", ingressOnly) }},
		{"the clients' labels", ingressOnly, officeIs("stranger")},
		{"the clients' egress", ingressOnly, func() { s.policy(office, "closed", "{podSelector: {}, policyTypes: [Ingress, Egress]}") }},
		{"while the daemon is down", friendsOnly, func() { s.n1.KillDaemon(); officeIs("stranger")(); s.n1.StartDaemon() }},
	} {
		t.Log(c.name)
		s.dropPolicies()
		s.waitNoTables()
		if officeIs("friend")(); c.before != "" {
			s.policy(shop, "friends", c.before)
		}
		s.agree()
		var talks []*talk
		for _, f := range s.Families() {
			for _, protocol := range []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP} {
				talks = append(talks, s.startTalk(s.n1.Host, server.Host, server.IP(f), protocol, true))
				for _, client := range clients {
					talks = append(talks, s.startTalk(client.Host, server.Host, server.IP(f), protocol, false),
						s.startTalk(client.Host, server.Host, server.IP(f), protocol, true),
						s.startTalk(client.Host, server.Host, serviceFor(server.IP(f)), protocol, false))
				}
			}
		}
		if slices.Contains(s.n1.Args, "--fast-path") {
			fastCarries(s.n1, 10, func() error { time.Sleep(100 * time.Millisecond); return nil }, fastPackets("vxlan"))
		}
		c.change()
		s.wantCut(talks)
		for _, k := range talks {
			k.end()
		}
	}
}
