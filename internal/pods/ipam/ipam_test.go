package ipam

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"testing"
)

func mustRange(t *testing.T, subnet string) Range {
	t.Helper()
	r, err := Range{Subnet: netip.MustParsePrefix(subnet)}.Complete()
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestSizes(t *testing.T) {
	for subnet, want := range map[string]uint64{"10.0.0.0/24": 253, "10.0.0.0/30": 1, "fd00::/126": 2, "fd00::/64": math.MaxUint64 - 1, "fd00::/48": math.MaxUint64} {
		if got := mustRange(t, subnet).Size(); got != want {
			t.Errorf("%s holds %d, want %d", subnet, got, want)
		}
	}
}

func TestBadRanges(t *testing.T) {
	subnet, a := netip.MustParsePrefix("10.0.0.0/24"), netip.MustParseAddr
	for _, r := range []Range{
		{}, {Subnet: netip.MustParsePrefix("0.0.0.0/0")}, {Subnet: netip.MustParsePrefix("fe80::/64")}, {Subnet: netip.MustParsePrefix("::ffff:10.0.0.0/120")},
		{Subnet: subnet, Gateway: a("10.0.1.1")}, {Subnet: subnet, Last: a("10.0.0.255")}, {Subnet: subnet, Last: a("10.0.0.1")},
		{Subnet: subnet, First: a("10.0.0.9"), Last: a("10.0.0.8")}, {Subnet: subnet, First: a("fd00::1")},
	} {
		if _, err := r.Complete(); err == nil {
			t.Errorf("accepted %+v", r)
		}
	}
}

// The store is compared with a model of round robin.
func TestRoundRobin(t *testing.T) {
	for seed, subnet := range []string{"10.0.0.0/28", "10.0.0.240/29", "fd00::/124"} {
		random, r, dir := rand.New(rand.NewPCG(uint64(seed), 0)), mustRange(t, subnet), Dir(t.TempDir())
		var ring []netip.Addr
		for a := r.Gateway.Next(); r.Contains(a); a = a.Next() {
			ring = append(ring, a)
		}
		model, cursor := map[netip.Addr]Owner{}, -1
		for step := range 400 {
			s, err := dir.Open(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			if a := ring[random.IntN(len(ring))]; random.IntN(5) < 3 {
				delete(model, a)
				err = s.Drop(a)
			} else if owner := (Owner{fmt.Sprint("c", step), "eth0"}); len(model) == len(ring) {
				if _, err := s.Next(0, Pool{r}, owner); !errors.Is(err, ErrExhausted) {
					t.Fatalf("a full range gave %v", err)
				}
			} else {
				for taken := true; taken; _, taken = model[ring[cursor]] {
					cursor = (cursor + 1) % len(ring)
				}
				if a, err = s.Next(0, Pool{r}, owner); a != ring[cursor] {
					t.Fatalf("step %d: got %s, want %s", step, a, ring[cursor])
				}
				model[a] = owner
			}
			s.Close()
			if leases, listErr := dir.Leases(); err != nil || listErr != nil || !maps.Equal(leases, model) {
				t.Fatalf("step %d: %v, %v: leases %v, want %v", step, err, listErr, leases, model)
			}
		}
	}
}

func TestSealBreaksOnlyByAnotherHand(t *testing.T) {
	dir, r := Dir(t.TempDir()), mustRange(t, "10.0.0.0/24")
	lease := func(wantSealed bool) netip.Addr {
		t.Helper()
		s, err := dir.Open(t.Context())
		if err != nil || s.Sealed != wantSealed {
			t.Fatalf("got %+v, %v; want Sealed %v", s, err, wantSealed)
		}
		defer s.Close()
		s.Sealed = true
		a, err := s.Next(0, Pool{r}, Owner{"c", "eth0"})
		if err != nil {
			t.Fatal(err)
		}
		return a
	}
	lease(false)
	if err := os.Remove(dir.path(lease(true))); err != nil {
		t.Fatal(err)
	}
	lease(false)
	lease(true)
}

func FuzzLease(f *testing.F) {
	for _, seed := range []string{"id\r\neth0", "id\n", "", "\x00\x00\x00", "\ufeff id \n eth0 \n"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		owner := parseOwner(data)
		if parseOwner(owner.encode()) != owner || strings.ContainsAny(owner.ContainerID+owner.IfName, "\x00\r\n ") || (Owner{}).Is(owner) {
			t.Fatalf("%q read as %+v", data, owner)
		}
	})
}
