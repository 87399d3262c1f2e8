package hostport

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

const someVeth = "veth0123456789a"

func entry(t *testing.T, text string) Entry {
	t.Helper()
	e, ok := parseEntry(someVeth + " " + text)
	if !ok {
		t.Fatalf("%q is no entry", text)
	}
	return e
}

func TestClash(t *testing.T) {
	const to4, to6 = " 10.0.0.2:1", " [fd00::2]:1"
	for _, c := range []struct {
		a, b string
		want bool
	}{
		{"tcp 0.0.0.0:80" + to4, "tcp 0.0.0.0:80" + to4, true},
		{"tcp 0.0.0.0:80" + to4, "tcp 192.0.2.1:80" + to4, true},
		{"tcp 192.0.2.1:80" + to4, "tcp 192.0.2.1:80" + to4, true},
		{"tcp 192.0.2.1:80" + to4, "tcp 192.0.2.2:80" + to4, false},
		{"tcp 0.0.0.0:80" + to4, "udp 0.0.0.0:80" + to4, false},
		{"tcp 0.0.0.0:80" + to4, "tcp 0.0.0.0:81" + to4, false},
		{"tcp 0.0.0.0:80" + to4, "tcp [::]:80" + to6, false},
	} {
		a, b := []Entry{entry(t, c.a)}, []Entry{entry(t, c.b)}
		_, _, forth := Clash(a, b)
		if _, _, back := Clash(b, a); forth != c.want || back != c.want {
			t.Errorf("%s against %s: %v and %v, want %v", c.a, c.b, forth, back, c.want)
		}
	}
}

// A lost claim is rebuilt from the rules, so both backends must hold all of it.
func TestEntriesCanBeReadBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	for range 300 {
		want := map[Entry]bool{}
		var entries []Entry
		for range 1 + random.IntN(5) {
			host, pod := pick("0.0.0.0", "192.0.2.1", "127.0.0.1"), "10.0.0.2"
			if random.IntN(2) == 0 {
				host, pod = pick("::", "2001:db8::1"), "fd00::2"
			}
			at := func(a string) netip.AddrPort {
				return netip.AddrPortFrom(netip.MustParseAddr(a), uint16(1+random.IntN(65535)))
			}
			e := Entry{someVeth, pick("tcp", "udp", "sctp"), at(host), at(pod)}
			want[e], entries = true, append(entries, e)
		}
		a := applied{Bridges: []string{"cni0"}, Settings: Settings{Loopback: random.IntN(2) == 0,
			CIDRs:   []netip.Prefix{netip.MustParsePrefix(pick("0.0.0.0/0", "::/0", "192.0.2.0/24"))},
			Primary: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}}

		fromSets, fromRules := map[Entry]bool{}, map[Entry]bool{}
		for _, set := range sets(entries) {
			for _, el := range set.Elements {
				if e, ok := entryOf(el); ok {
					fromSets[e] = true
				}
			}
		}
		b := iptablesBackend{saved: map[inet.Family][]xt.Line{
			inet.IPv4: rules(a, inet.IPv4, entries), inet.IPv6: rules(a, inet.IPv6, entries),
		}}
		read, _ := b.entries()
		for _, e := range read {
			fromRules[e] = true
		}
		if !maps.Equal(fromSets, want) || !maps.Equal(fromRules, want) {
			t.Fatalf("wrote %v; nftables gave %v, iptables %v", want, fromSets, fromRules)
		}
	}
}

func FuzzEntry(f *testing.F) {
	f.Add(someVeth + " tcp 0.0.0.0:80 10.0.0.2:8080")
	f.Add(someVeth + ` udp [fe80::1%"x]:53 [fd00::2]:53`)
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = entryOf(nft.Element{Key: text[:len(text)/2], Value: text[len(text)/2:]})
		if e, ok := parseEntry(text); ok && strings.ContainsAny(e.String(), "\"'\\\n%") {
			t.Fatalf("%q could escape from its rule", e)
		}
	})
}
