package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/policy/source"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/pkg/config"
)

// checkPolicies finds policies that nothing enforces. With policy on, the daemon's conditions say how that goes.
func checkPolicies(ctx context.Context, f *facts) ([]Finding, error) {
	switch {
	case f.cfg.Node.NodesFile != "":
		return nil, errNotApplicable
	case f.cfg.NetworkPolicy:
		return nil, nil
	case !f.privileged:
		return nil, errNoRights
	case f.sign(engineSigns) != "":
		return nil, nil
	}
	hint := errors.New("the daemon may not list policies; kubectl k3snet doctor does, with your credentials")
	if f.client == nil {
		return nil, hint
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	n, example, err := source.Count(ctx, f.client)
	if kube.Refused(err) {
		err = hint
	}
	if n == 0 {
		return nil, err
	}
	return []Finding{{
		fmt.Sprintf("the cluster has network policies (%d), such as %s, and nothing on this node seems to enforce them", n, example),
		"k3snet enforces them only with networkPolicy set to true (without a configuration file, --network-policy), " +
			"which needs the rights in docs/install.md",
	}}, err
}

// secondEngine mentions an engine that works beside ours.
func secondEngine(f *facts) []string {
	if !f.cfg.NetworkPolicy || f.cfg.Mode == config.ModeDisabled {
		return nil
	}
	sign := f.sign(engineSigns)
	if sign == "" {
		return nil
	}
	return []string{fmt.Sprintf("a second policy engine has rules on this node (%s): a connection needs the consent of both, "+
		"and explain knows only k3snet's. If it is k3s's, start the servers with --disable-network-policy; "+
		"its rules stay until the node reboots", sign)}
}

// engineSigns are in the names of other policy engines' tables, chains and links.
var engineSigns = regexp.MustCompile(`(?i)\b(KUBE-NWPLCY|KUBE-ROUTER|KUBE-POD-FW|cali-|calico|cilium|antrea|WEAVE-NPC)|network-?polic`)

// sign returns the first match among the names of others' tables, chains and links, or none.
func (f *facts) sign(signs *regexp.Regexp) string {
	if f.names == nil {
		f.names = new(f.readNames())
	}
	return signs.FindString(*f.names)
}

func (f *facts) readNames() string {
	var conn nft.Conn
	defer conn.Close()
	var texts []string
	chains, _ := conn.Chains(nft.AnyFamily)
	for _, c := range chains {
		if !strings.HasPrefix(c.Table.Name, "k3snet") {
			texts = append(texts, c.Table.Name+" "+c.Name)
		}
	}
	links, _ := net.Interfaces()
	for _, l := range links {
		texts = append(texts, l.Name)
	}
	for _, t := range f.legacy {
		texts = append(texts, t.Rules)
	}
	return strings.Join(texts, "\n")
}
