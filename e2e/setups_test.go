package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// setUp is the names of some traits, at most one of each group.
type setUp []string

func (s setUp) String() string { return strings.Join(s, " ") }

func (s setUp) without(name string) setUp {
	return slices.DeleteFunc(slices.Clone(s), func(other string) bool { return other == name })
}

func generateSetUp(seed int) (s setUp) {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	for _, g := range traitGroups {
		if random.IntN(100) < g.percent {
			s = append(s, g.name+":"+g.traits[random.IntN(len(g.traits))].name)
		}
	}
	if slices.Contains(s, "stack:dual") || slices.Contains(s, "stack:ipv6") {
		// With these flannel could not start, and there would be nothing to compare.
		s = s.without("mtu:576").without("mtu:1280").without("sysctl:no-ipv6-on-new-links")
	}
	if slices.Contains(s, "pods:network-holds-nodes") {
		// There flannel's Network also says whom not to masquerade, which k3snet must be told too.
		s = s.without("k3snet:no-cluster-cidr")
	}
	return s
}

func needSetUps(t *testing.T) {
	t.Helper()
	for _, program := range []string{"etcd", "kube-apiserver", "nft", "iptables-legacy"} {
		lab.Need(t, program)
	}
	lab.New(t, lab.Options{Nodes: 1, NoDaemon: true}).Nodes[0].PrepareForFlannel(lab.Flannel{})
}

// Wherever flannel carries a flow k3snet must too, with the same source, and
// what a rule of the host denies under flannel must stay denied.
func TestGeneratedSetUps(t *testing.T) {
	t.Parallel()
	needSetUps(t)
	given := os.Getenv("K3SNET_SETUP")
	try := func(t *testing.T, s setUp) {
		s, v := judge(t, s)
		t.Logf("%s [%s]: %s", path.Base(t.Name()), s, v)
		if len(v.losses) > 0 {
			if given != "" {
				s, v = shrink(t, s, v)
			}
			t.Errorf("k3snet does worse than flannel with K3SNET_SETUP=%q:\n%s", s, strings.Join(v.losses, "\n"))
		}
	}
	if given != "" {
		for text := range strings.SplitSeq(given, ",") {
			t.Run("given", func(t *testing.T) { t.Parallel(); try(t, strings.Fields(text)) })
		}
		return
	}
	first, count := setUpNumber(t, "K3SNET_SETUPS_SEED", "1"), setUpNumber(t, "K3SNET_SETUPS", "8")
	for seed := first; seed < first+count; seed++ {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) { t.Parallel(); try(t, generateSetUp(seed)) })
	}
}

func setUpNumber(t *testing.T, variable, otherwise string) int {
	t.Helper()
	n, err := strconv.Atoi(cmp.Or(os.Getenv(variable), otherwise))
	if err != nil {
		t.Fatalf("%s: %v", variable, err)
	}
	return n
}

// advice has the trait for each flag that the takeover check may name.
var advice = map[string]string{
	"--accept-routed":                "routed:accepted",
	"--iptables-forward-rules=false": "accept:off",
}

// judge believes a loss only if the takeover check does not foretell it, and a
// patient second try shows one too. A setting that the check names must help.
func judge(t *testing.T, s setUp) (setUp, verdict) {
	t.Helper()
	const takeover = "start:takeover"
	v := compare(t, s, hasty)
	if len(v.losses) > 0 && !slices.Contains(s, takeover) {
		if checked := compare(t, append(slices.Clone(s), takeover), hasty); checked.refusal != "" {
			v = checked
		}
	}
	for flag, trait := range advice {
		if strings.Contains(v.refusal, flag) && !slices.Contains(s, trait) {
			return judge(t, append(s, trait))
		}
	}
	if len(v.losses) > 0 {
		return s, compare(t, s, patient)
	}
	return s, v
}

// shrink drops each trait that the loss does not need.
func shrink(t *testing.T, s setUp, v verdict) (setUp, verdict) {
	t.Helper()
	for _, name := range s {
		if slices.Contains(slices.Collect(maps.Values(advice)), name) {
			continue
		}
		if smaller := compare(t, s.without(name), patient); len(smaller.losses) > 0 {
			s, v = s.without(name), smaller
		}
	}
	return s, v
}
