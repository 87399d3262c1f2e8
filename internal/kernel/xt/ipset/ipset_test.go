package ipset

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestSets(t *testing.T) {
	kerneltest.Isolate(t)
	must, sh, p := kerneltest.Must, kerneltest.Sh, netip.MustParsePrefix
	must(t, Supported())
	ensure := func(s Set, want string) {
		t.Helper()
		if change, err := Ensure(s); fmt.Sprint(change) != want || err != nil {
			t.Errorf("got %v, %v; want %s", change, err, want)
		}
	}
	four := Set{Name: "four", Members: []netip.Prefix{p("10.0.1.0/24"), p("10.0.0.1/32")}}
	ensure(four, "{true [10.0.0.1/32 10.0.1.0/24] []}")
	ensure(four, "{false [] []}")
	sh(t, "ipset del four 10.0.0.1; ipset add four 10.9.0.0/16")
	ensure(four, "{false [10.0.0.1/32] [10.9.0.0/16]}")
	must(t, Update("four", []netip.Prefix{p("10.0.2.0/24")}, four.Members))
	if got := sh(t, "ipset list four"); !strings.HasSuffix(got, "Members: 10.0.2.0/24") {
		t.Errorf("got %s", got)
	}

	six := Set{Name: "six", Family: inet.IPv6, Timeout: 5 * time.Minute, Size: 64}
	ensure(six, "{true [] []}")
	sh(t, "ipset add six fd00::1")
	ensure(six, "{false [] []}")
	members, err := Members("six")
	if header := sh(t, "ipset list six"); fmt.Sprint(members) != "[fd00::1/128]" || !strings.Contains(header, "maxelem 64 timeout 300") {
		t.Errorf("got %v, %v in %s", members, err, header)
	}

	sh(t, "iptables-nft -A INPUT -m set --match-set four src; iptables-nft -F")
	items := Owned("four", "five", "six")
	must(t, errors.Join(kernel.Remove(items), kernel.Remove(items)))
	if names, left := fmt.Sprint(kernel.Names(items)), sh(t, "ipset list -n"); names != "[ipset four ipset six]" || left != "" {
		t.Errorf("removed %s, and left %q", names, left)
	}
}
