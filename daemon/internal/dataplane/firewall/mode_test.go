package firewall

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/pkg/config"
)

// without gives the kernel a match that it lacks in place of one kind of expression.
func without(conn *nft.Conn, kind expr.Any) func(nft.Table) error {
	isKind := func(e expr.Any) bool { return fmt.Sprintf("%T", e) == fmt.Sprintf("%T", kind) }
	return func(t nft.Table) error {
		for _, chain := range t.Chains {
			for _, r := range chain.Rules {
				if i := slices.IndexFunc(r.Exprs, isKind); i >= 0 {
					r.Exprs[i] = &expr.Objref{Type: 1, Name: "absent"}
				}
			}
		}
		return conn.Try(t)
	}
}

func TestSoundKernelGetsOneTrial(t *testing.T) {
	kerneltest.Isolate(t)
	conn, trials := &nft.Conn{}, 0
	defer conn.Close()
	kerneltest.Must(t, New(config.FirewallAuto).chooseMode(t.Context(), conn, func(table nft.Table) error {
		trials++
		return conn.Try(table)
	}))
	if trials != 1 {
		t.Errorf("there were %d", trials)
	}
}

func TestModeIsChosenByTryingTheRules(t *testing.T) {
	kerneltest.Isolate(t)
	conn := &nft.Conn{}
	defer conn.Close()
	for _, c := range []struct {
		asked   config.FirewallMode
		missing expr.Any
		want    string
	}{
		{config.FirewallAuto, nil, `nftables "" true`},
		{config.FirewallAuto, &expr.Fib{}, `nftables "nft" true`},
		{config.FirewallAuto, &expr.Masq{}, `iptables "nft" true`},
		{config.FirewallAuto, &expr.Dynset{}, `iptables "nft" true`},
		{config.FirewallNFTables, &expr.Masq{}, `nftables "" false`},
	} {
		f := New(c.asked)
		err := f.chooseMode(t.Context(), conn, without(conn, c.missing))
		if got := fmt.Sprintf("%s %q %t", f.mode, f.flavour, err == nil); got != c.want {
			t.Errorf("%s without %T: got %s, %v; want %s", c.asked, c.missing, got, err, c.want)
		}
		if strings.Contains(fmt.Sprint(err), "lacks") {
			t.Errorf("a module that is there is blamed: %v", err)
		}
	}
	if left := kerneltest.Sh(t, "nft list ruleset"); left != "" {
		t.Errorf("the trials left %s", left)
	}
}
