package firewall

import (
	"errors"
	"fmt"
	"hash/crc32"
	"os/exec"

	"github.com/google/nftables"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// acceptChain goes last, so that policy engines and the administrator's own
// rules decide first.
var acceptChain = ownChain{table: "filter", parent: "FORWARD", name: "K3SNET-FORWARD", last: true}

// AcceptForward has pod traffic accepted in each iptables FORWARD chain that
// exists. It creates none, and runs no command on a host that has none.
func (f *Firewall) AcceptForward(p *plan.Plan) error {
	rules := []xtRule{
		{fmt.Sprintf("-i %q -j ACCEPT", f.cfg.Bridge), fmt.Sprintf("from pods [k3snet %08x]", crc32.ChecksumIEEE([]byte(f.cfg.Bridge)))},
		{fmt.Sprintf("-m mark --mark %#[1]x/%#[1]x -j ACCEPT", ForwardMark), "to pods [k3snet]"},
	}
	var errs []error
	for _, t := range tools {
		if !f.cfg.Firewall.AcceptForward || !p.Range(t.family).IsValid() {
			_, err := t.remove(acceptChain, false)
			errs = append(errs, err)
			continue
		}
		if !t.mayHave(acceptChain.table, acceptChain.parent) {
			continue
		}
		changed, err := t.ensure(acceptChain, rules)
		if changed {
			f.polled = nil
		}
		switch {
		case errors.Is(err, exec.ErrNotFound) && t.flavour == nft && !dropsByDefault(t):
		case err != nil:
			errs = append(errs, fmt.Errorf("accepting pod traffic in %s's FORWARD chain: %w", t, err))
		case changed && f.accepting:
			f.repaired("forward")
		}
	}
	f.accepting = true
	return errors.Join(errs...)
}

func dropsByDefault(t tool) bool {
	c := nftChain(t.family, acceptChain.table, acceptChain.parent)
	return c != nil && same(c.Policy, new(nftables.ChainPolicyDrop))
}

func removeAccept(dryRun bool) (removed []string, err error) {
	for _, t := range tools {
		some, failed := t.remove(acceptChain, dryRun)
		removed, err = append(removed, some...), errors.Join(err, failed)
	}
	return removed, err
}
