package trace

import (
	"net/netip"
	"strings"
	"testing"
)

var (
	client, server = netip.MustParseAddrPort("10.42.1.2:61000"), netip.MustParseAddrPort("10.42.2.2:53")
	leaves         = []Place{{Hook: Prerouting}, {Hook: Prerouting, End: true}, {Hook: Postrouting}, {Hook: Postrouting, End: true}}
	arrives        = append(leaves[:4:4], Place{Hook: ToPod, End: true})
)

func visit(node string, ttl uint8, reply Kind, places []Place) Visit {
	v, p := Visit{Node: node}, Packet{From: client, To: server, TTL: ttl, Kind: Datagram}
	if reply != "" {
		p = Packet{From: server, To: client, TTL: ttl, Kind: reply, MTU: 1300}
	}
	for _, place := range places {
		v.Sightings = append(v.Sightings, Sighting{Place: place, Reply: reply != "", Packet: p})
	}
	return v
}

// These are the turns that the lab's cluster does not take.
func TestJudge(t *testing.T) {
	sent, delivered := visit("n1", 64, "", leaves), visit("n2", 63, "", arrives)
	answered := []Visit{visit("n1", 63, Datagram, arrives), visit("n2", 64, Datagram, leaves)}
	doubted := visit("n2", 63, "", leaves)
	doubted.Obstacle = &Cause{Name: NoNeighbour}
	transit := visit("n3", 64, "", []Place{{Hook: Prerouting, Wrapped: true}, {Hook: Postrouting, End: true, Wrapped: true}})
	astray := sent
	astray.Route = &Route{Text: "default"}

	for name, c := range map[string]struct {
		visits []Visit
		want   string
	}{
		"silence over UDP":            {[]Visit{delivered, sent}, "no answer came"},
		"a node that only routes":     {[]Visit{sent, transit, delivered}, "it reaches pod db"},
		"an answer outweighs a doubt": {append(answered, sent, doubted), "pod db answers"},
		"a doubt alone":               {[]Visit{sent, doubted}, string(NoNeighbour)},
		"the sender learns the MTU":   {[]Visit{sent, visit("n1", 64, TooBig, arrives)}, "to 1300 bytes"},
		"lost with no tunnel":         {[]Visit{sent}, string(InUnderlay)},
		"lost by a foreign route":     {[]Visit{astray}, string(NoRoute)},
		"lost with no rule to blame":  {[]Visit{sent, visit("n2", 63, "", leaves[:1])}, string(Unknown)},
	} {
		r := Judge(Scene{
			Probe: Probe{Protocol: UDP, From: client.Addr(), To: server}, Sender: "n1", Watched: []string{"n1", "n2", "n3"},
			Visits: c.visits, Owners: map[netip.Addr]Owner{server.Addr(): {Name: "pod db", Node: "n2"}},
		})
		got := r.Summary
		if !r.OK {
			got = string(r.Cause.Name)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
