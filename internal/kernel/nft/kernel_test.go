package nft

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

var (
	must, sh = kerneltest.Must, kerneltest.Sh
	testID   = TableID{Inet, "t"}
	v4, v6   = inet.IPv4, inet.IPv6
)

func isolated(t *testing.T) *Conn {
	kerneltest.Isolate(t)
	c := &Conn{}
	t.Cleanup(c.Close)
	return c
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func intervals(name string, f inet.Family, members ...string) Set {
	s := Set{Name: name, Key: AddressType(f), Interval: true}
	s.Elements = s.ElementsOf(prefixes(members...))
	return s
}

// settle ensures a table, and checks that there is nothing left to write.
func settle(t *testing.T, c *Conn, table Table) Changes {
	t.Helper()
	changes, err := c.Ensure(table)
	must(t, err)
	before := generation(t, c)
	again, err := c.Ensure(table)
	must(t, err)
	if has, _ := c.HasRules(table); again.Any() || !has || generation(t, c) != before {
		t.Fatalf("a second Ensure wrote %+v, or HasRules is %t:\n%s", again, has, sh(t, "nft list ruleset"))
	}
	return changes
}

// generation counts the kernel's transactions.
func generation(t *testing.T, c *Conn) (n uint32) {
	must(t, c.Do(question(unix.NFT_MSG_GETGEN, 0, TableID{}), func(m kernel.Message) {
		n = number(attribute(m.Data[headerSize:], unix.NFTA_GEN_ID))
	}))
	return n
}

// everyExpression has rules as nft prints them.
func everyExpression() map[string]Exprs {
	is4, is6, join := IsFamily(v4), IsFamily(v6), func(parts ...Exprs) Exprs { return slices.Concat(parts...) }
	tcp := Protocol.Is(unix.IPPROTO_TCP)
	return map[string]Exprs{
		`iifname "cni0" oifname != "eth0" accept`: join(InLink.Is(LinkName("cni0")...),
			OutLink.IsNot(LinkName("eth0")...), Then(Accept)),
		`iifname "cni1" return`:                   join(InLink.Is([]byte("cni1\x00")...), Then(Return)),
		"tcp dport 80 jump other":                 join(tcp, DestinationPort.Is(Port(80)...), Then(Jump("other"))),
		"tcp dport 256 jump other":                join(tcp, DestinationPort.Is(Port(256)...), Then(Jump("other"))),
		"@th,96,32 & 0xffffff00 == 0x100 notrack": join(Transport(12, 4).Masked([]byte{255, 255, 255, 0}).Is(0, 0, 1, 0), NoTrack()),
		"ip saddr 10.0.0.0/9 ip daddr 10.0.0.1": join(is4, Source(v4).In(prefixes("10.0.0.0/9")[0]),
			Destination(v4).In(prefixes("10.0.0.1/32")[0])),
		"ip6 saddr fd00::/9 ip6 daddr ::1": join(is6, Source(v6).In(prefixes("fd00::/9")[0]),
			Destination(v6).In(prefixes("::1/128")[0])),
		"ct state invalid drop":                     join(IsInvalid(), Then(Drop)),
		"ct state established,related":              IsEstablished(),
		"ct status dnat counter packets 0 bytes 0":  join(IsTranslated(), Count()),
		`fib daddr type local`:                      join(IsToLocal()),
		"ct mark set ct mark | 0x00001000":          MarkConnection(0x1000),
		"meta mark set meta mark & 0xffffefff":      Unmark(0x1000),
		"ip saddr @nets ip daddr != @nets":          join(is4, InSet("nets", Source(v4)), NotInSet("nets", Destination(v4))),
		"update @lately { ip saddr }":               join(is4, Record("lately", Source(v4))),
		"meta l4proto . th dport vmap @ports":       Dispatch("ports", Protocol, DestinationPort),
		"meta priority set ip saddr map @classes":   join(is4, Lookup("classes", Source(v4)), SetMeta(expr.MetaKeyPRIORITY)),
		"dnat ip to ip daddr . th dport map @to4":   join(is4, Lookup("to4", Destination(v4), DestinationPort), DNAT(v4)),
		"dnat ip6 to ip6 daddr . th dport map @to6": join(is6, Lookup("to6", Destination(v6), DestinationPort), DNAT(v6)),
		"ip protocol 253 masquerade":                join(is4, payload(expr.PayloadBaseNetworkHeader, 9, 1).Is(253), Masquerade(false)),
		"masquerade fully-random":                   Masquerade(true),
		"limit rate 10/second burst 50 packets":     {&expr.Limit{Rate: 10, Unit: expr.LimitTimeSecond, Burst: 50}},
		"log group 107":                             {&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: 107}},
		"reject with tcp reset":                     join(tcp, Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}),
	}
}

func tableWith(rules ...Rule) Table {
	endpoint := func(f inet.Family) Type { return ConcatType(AddressType(f), PortType) }
	return Table{ID: testID, Chains: []Chain{{Name: "rules", Rules: rules}, {Name: "other"}}, Sets: []Set{
		intervals("nets", v4, "10.0.0.0/24"),
		{Name: "lately", Key: AddressType(v4), Dynamic: true, Timeout: 300 * time.Second},
		{Name: "ports", Key: ConcatType(ProtocolType, PortType), Value: VerdictType,
			Elements: []Element{
				{Key: Concat([]byte{6}, Port(22)), Verdict: Jump("other")}, {Key: Concat([]byte{17}, Port(53)), Verdict: Drop},
			}},
		{Name: "classes", Key: AddressType(v4), Value: nftables.TypeClassID, Interval: true},
		{Name: "to4", Key: endpoint(v4), Value: endpoint(v4),
			Elements: []Element{
				{Key: Concat([]byte{10, 0, 0, 1}, Port(80)), Value: Concat([]byte{10, 0, 0, 2}, Port(8080)), Comment: "web"},
			}},
		{Name: "to6", Key: endpoint(v6), Value: endpoint(v6)},
	}}
}

func TestEveryExpressionComesBackAsWritten(t *testing.T) {
	c := isolated(t)
	all := everyExpression()
	texts := slices.Sorted(maps.Keys(all))
	var rules []Rule
	for _, text := range texts {
		rules = append(rules, Rule{"why", all[text]})
	}
	settle(t, c, tableWith(rules...))
	printed := sh(t, "nft list ruleset")
	for _, text := range append(texts, "tcp . 22 : jump other", "udp . 53 : drop", `10.0.0.1 . 80 comment "web" : 10.0.0.2 . 8080`) {
		if !strings.Contains(printed, text) {
			t.Errorf("nft does not print %s in:\n%s", text, printed)
		}
	}
	listed, err := c.Rules(testID, "rules")
	must(t, err)
	for i := range listed {
		for j := range rules {
			if same := sameRules(Inet, listed[i:i+1], rules[j:j+1]); same != (i == j) {
				t.Errorf("%s is the same as %s: %t", texts[i], texts[j], same)
			}
		}
	}

	rule := NewRule("", SourceMAC.Is(2, 0, 0, 0, 0, 1), EtherType.Is(Port(unix.ETH_P_IP)...), Then(Drop))
	settle(t, c, Table{ID: TableID{Bridge, "b"}, Chains: []Chain{{"out", Base{Type: Filter, Hook: Output, Priority: 0}, []Rule{rule}}}})
	if got := sh(t, "nft list table bridge b"); !strings.Contains(got, "ether saddr 02:00:00:00:00:01 meta protocol ip drop") {
		t.Errorf("the bridge table is %s", got)
	}
}

func guarded() Table {
	return Table{ID: testID,
		Sets: []Set{intervals("nets", v4, "10.0.0.0/24"),
			{Name: "lately", Key: AddressType(v4), Dynamic: true, Timeout: time.Minute, Size: 8}},
		Chains: []Chain{{"out", Base{Type: Filter, Hook: Output, Priority: PriorityMangle}, []Rule{
			NewRule("udp", IsFamily(v4), Protocol.Is(unix.IPPROTO_UDP), Count(), Record("lately", Destination(v4))),
			NewRule("nets", IsFamily(v4), InSet("nets", Destination(v4)), Then(Drop)),
		}}}}
}

func TestDamageIsMended(t *testing.T) {
	c := isolated(t)
	settle(t, c, guarded())
	want := sh(t, "nft list ruleset")
	const nets, udp = `ip daddr @nets drop comment "nets"`, `meta nfproto ipv4 meta l4proto udp counter`
	withRules := func(last string) string {
		return "flush chain inet t out; add rule inet t out " + udp +
			` update @lately { ip daddr } comment "udp"; add rule inet t out ` + last
	}
	withHook := func(hook string) string {
		return "flush chain inet t out; delete chain inet t out; add chain inet t out { type filter hook " + hook + "; }; " +
			withRules(nets)
	}
	for damage, rulesChange := range map[string]bool{
		withRules(nets):                           false,
		withHook("output priority -150"):          false,
		"flush set inet t nets":                   false,
		"add element inet t nets { 10.1.0.0/16 }": false,
		"flush set inet t nets; add element inet t nets { 10.0.0.0-10.0.0.77 }": false,

		"flush ruleset":                                       true,
		"flush table inet t":                                  true,
		"add table inet t { flags dormant; }":                 true,
		"add chain inet t out { policy drop; }":               true,
		withHook("input priority -150"):                       true,
		withHook("output priority -149"):                      true,
		withRules(`ip daddr @nets accept comment "nets"`):     true,
		withRules(`ip daddr != @nets drop comment "nets"`):    true,
		withRules(`ip daddr @nets comment "nets"`):            true,
		withRules(`socket transparent 1 ` + nets):             true,
		"insert rule inet t out tcp dport { 1, 2 } accept":    true,
		"insert rule inet t out jump { tcp dport 1 accept; }": true,

		"flush table inet t; delete set inet t nets; add set inet t nets { type ipv6_addr; flags interval; }": true,
		"flush table inet t; delete set inet t nets; add set inet t nets { type ipv4_addr; }":                 true,
		"add chain inet t a; add chain inet t b; add rule inet t a jump b; add map inet t m { type mark : verdict; };" +
			"add element inet t m { 1 : jump a }; add rule inet t out meta mark vmap @m": true,
	} {
		sh(t, "nft '%s'", damage)
		if has, _ := c.HasRules(guarded()); !has && !rulesChange {
			t.Errorf("%s: HasRules is false", damage)
		}
		if changes := settle(t, c, guarded()); changes.Rules != rulesChange {
			t.Errorf("%s: Ensure reports %+v", damage, changes)
		}
		if got := sh(t, "nft list ruleset"); got != want {
			t.Fatalf("%s: got\n%s\nwant\n%s", damage, got, want)
		}
	}
}

func TestOnlyTheDifferenceIsWritten(t *testing.T) {
	c := isolated(t)
	table := guarded()
	if changes := settle(t, c, table); !changes.Rules || len(changes.Sets) != 2 || !changes.Sets[0].New {
		t.Errorf("a new table gave %+v", changes)
	}
	sh(t, "ip link set lo up")
	conn, err := net.Dial("udp", "127.0.0.7:9")
	must(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("x"))
	must(t, err)

	table.Chains[0].Rules[1].Comment = "another comment"
	if changes := settle(t, c, table); changes.Any() {
		t.Errorf("a comment, a count or a recorded address gave %+v", changes)
	}
	table.Sets[0] = intervals("nets", v4, "10.0.1.0/24", "255.255.255.0/24")
	table.Sets = append(table.Sets, intervals("more", v6, "fd00::/64"))
	table.Chains = append(table.Chains, Chain{Name: "more", Rules: []Rule{NewRule("", Then(Accept))}})
	var got []string
	for _, s := range settle(t, c, table).Sets {
		got = append(got, fmt.Sprint(s.Set, " ", s.New, Ranges(s.Added), Ranges(s.Removed)))
	}
	want := []string{
		"nets false [10.0.1.0-10.0.1.255 255.255.255.0-255.255.255.255] [10.0.0.0-10.0.0.255]",
		"more true [fd00::-fd00::ffff:ffff:ffff:ffff] []",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got changes %q, want %q", got, want)
	}
	counts, err := c.Packets(testID)
	must(t, err)
	lately, err := c.Addresses(testID, "lately")
	must(t, err)
	if fmt.Sprint(counts, lately) != "map[udp:1] [127.0.0.7]" {
		t.Errorf("counted %v and recorded %v", counts, lately)
	}
}

func TestUpdateIsAllOrNothing(t *testing.T) {
	c := isolated(t)
	settle(t, c, guarded())
	of := func(member string) []Element { return intervals("", v4, member).Elements }
	must(t, c.Update(testID, SetChange{Set: "nets", Added: of("10.0.0.0/23"), Removed: of("10.0.0.0/24")}))
	err := c.Update(testID, SetChange{Set: "nets", Added: of("10.8.0.0/24"), Removed: of("10.9.0.0/24")})
	if got := sh(t, "nft list set inet t nets"); !errors.Is(err, unix.ENOENT) || !strings.Contains(got, "{ 10.0.0.0/23 }") {
		t.Errorf("got %v and %s", err, got)
	}
	if changes := settle(t, c, guarded()); changes.Rules || len(changes.Sets) != 1 {
		t.Errorf("after a refusal Ensure gave %+v", changes)
	}
}

func TestFiftyThousandElements(t *testing.T) {
	c := isolated(t)
	const count = 50_000
	// With its size known the hash table does not grow while it is read.
	singles, ranges := Set{Name: "singles", Key: AddressType(v4), Size: count}, intervals("ranges", v6)
	for i := range count {
		singles.Elements = append(singles.Elements, Element{Key: string([]byte{10, 0, byte(i >> 8), byte(i)}), Comment: "veth0123456789a"})
		if i < count/10 {
			ranges.Elements = append(ranges.Elements, ranges.ElementsOf(prefixes(fmt.Sprintf("fd00:%x::/32", i)))...)
		}
	}
	_, err := c.Ensure(Table{ID: testID, Sets: []Set{singles, ranges}})
	must(t, err)
	for _, want := range []Set{singles, ranges} {
		got, _, err := c.ReadSet(testID, want.Name)
		must(t, err)
		if !slices.Equal(got.Elements, want.Elements) {
			t.Errorf("set %s has %d elements, or others than the %d written", want.Name, len(got.Elements), len(want.Elements))
		}
	}
}

func TestForeignTablesAreReadAndRemoved(t *testing.T) {
	c := isolated(t)
	must(t, c.Supported())
	id := TableID{IP, "f"}
	sh(t, `nft 'add table ip f; add chain ip f in { type filter hook input priority 7; policy drop; }; add chain ip f pod;
		add rule ip f pod masquerade; add rule ip f in accept comment "stays"; add chain ip f to; add rule ip f to jump pod'`)
	chain, exists, err := c.Chain(id, "in")
	must(t, err)
	if !exists || chain.Base != (Base{Type: Filter, Hook: Input, Priority: 7, Drops: true}) {
		t.Errorf("got chain %+v", chain)
	}
	rules, err := c.Rules(id, "")
	must(t, err)
	if len(rules) != 3 || rules[0].Comment != "stays" || rules[0].Masquerades() ||
		!rules[1].Masquerades() || rules[2].Verdict() != Jump("pod") {
		t.Fatalf("got rules %+v", rules)
	}
	must(t, c.Delete(id, rules[2:], []string{"pod"}))
	if _, exists, err := c.Chain(id, "pod"); exists || err != nil {
		t.Errorf("the deleted chain exists: %t, %v", exists, err)
	}
	items, err := c.Owned(id)
	must(t, errors.Join(err, kernel.Remove(items), kernel.Remove(items)))
	left, err := c.Owned(id)
	if fmt.Sprint(kernel.Names(items)) != "[nftables table ip f]" || len(left) > 0 || err != nil || sh(t, "nft list ruleset") != "" {
		t.Errorf("removed %v, and left %v, %v", kernel.Names(items), left, err)
	}
}

func TestEvents(t *testing.T) {
	c := isolated(t)
	listener, err := kernel.Listen(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	must(t, err)
	settle(t, c, Table{ID: testID, Chains: []Chain{{Name: "a"}}})
	sh(t, "nft add rule inet t a accept; nft add table ip u; nft delete table ip u")
	want := []Event{
		{Table: testID, Own: true}, {Table: testID, Chain: "a", Own: true}, {Table: testID, Chain: "a", Accepts: true},
		{Table: TableID{IP, "u"}}, {Table: TableID{IP, "u"}, TableDeleted: true},
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var got []Event
	must(t, listener.Run(ctx, func(m kernel.Message) {
		if e, ok := c.Event(m); ok {
			got = append(got, e)
		}
		if len(got) == len(want) {
			cancel()
		}
	}, func() {}))
	if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
