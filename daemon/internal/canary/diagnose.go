package canary

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// diagnosis says what stops pod traffic inside the cluster, and what stops only the way out.
type diagnosis struct {
	inside, outside error
	advice          string
}

func (d diagnosis) err() error { return errors.Join(d.inside, d.outside) }

// A cause stops some ways.
type cause struct {
	text, advice string
	stops        []string
	inside       bool
}

// diagnose names what stops the ways that did not pass. A loss that policy or the host's choice may explain is no fault.
func diagnose(ctx context.Context, links *rtnl.Conn, ways []way, fates []fate, policyRefuses bool) (d diagnosis) {
	var conn nft.Conn
	defer conn.Close()
	var rules *rulewalk.Host
	var causes []cause
	for i, w := range ways {
		if fates[i] == passed {
			continue
		}
		c := unrouted(w)
		if w.noRoute == nil {
			if rules == nil {
				rules = rulewalk.ReadHost(ctx, &conn)
			}
			out, _ := links.LinkByIndex(w.out)
			c = dropped(rules, w, out, fates[i] == lost && !policyRefuses)
		}
		if c.text == "" {
			continue
		}
		at := slices.IndexFunc(causes, func(known cause) bool { return known.text == c.text })
		if at < 0 {
			at, causes = len(causes), append(causes, c)
		}
		if known := &causes[at]; !slices.Contains(known.stops, w.what) {
			known.stops, known.inside = append(known.stops, w.what), known.inside || !w.leaves
		}
	}
	for _, c := range causes {
		err := fmt.Errorf("%s this node's pod traffic: %s", c.text, strings.Join(c.stops, ", "))
		if c.inside {
			d.inside = errors.Join(d.inside, err)
		} else {
			d.outside = errors.Join(d.outside, err)
		}
		d.advice = cmp.Or(d.advice, c.advice)
	}
	return d
}

func unrouted(w way) cause {
	f := inet.FamilyOf(w.to)
	if w.leaves {
		return cause{
			text: fmt.Sprintf("no %s default route takes", f),
			advice: fmt.Sprintf("See ip rule, and ip route get %s from %s iif %s. "+
				"If the node is meant to have no default route, restart the daemon", host.Outside[f], w.from, w.in.Name),
		}
	}
	return cause{
		text:   fmt.Sprintf("no route from %s on %s to %s takes", w.from, w.in.Name, w.to),
		advice: fmt.Sprintf("See ip rule, and ip route get %s from %s iif %s", w.to, w.from, w.in.Name),
	}
}

// dropped returns the zero cause if there is no fault. Unless the host is known to drop the probe, it takes a rule that says so.
func dropped(rules *rulewalk.Host, w way, out rtnl.Link, byHost bool) cause {
	if slices.ContainsFunc(rules.Tables, deniesUnknownPods) {
		return cause{}
	}
	p := rulewalk.Packet{
		In: &rulewalk.Link{Name: w.in.Name, Index: w.in.Index}, Out: &rulewalk.Link{Name: out.Name, Index: out.Index},
		Src: w.from, Dst: w.to, Protocol: unix.IPPROTO_TCP, Port: destinationPort, MarkBits: layout.ProbeMark,
	}
	if w.leaves {
		p.Dst = host.Outside[inet.FamilyOf(w.to)] // many hosts rightly drop the probe's own
	}
	for _, t := range rules.Tables {
		if drops := t.Follow(p); len(drops) > 0 {
			return cause{text: drops[0].String(), advice: adviceOn(drops[0], w)}
		}
	}
	if !byHost || w.leaves {
		return cause{}
	}
	return cause{
		text:   "a rule that cannot be judged by reading it, or another program, drops",
		advice: status.UnnamedDropAdvice,
	}
}

// deniesUnknownPods knows kube-router's --netpol-default-deny, which rejects every address that no pod has.
func deniesUnknownPods(t *rulewalk.Table) bool { return t.Length("KUBE-NWPLCY-TAIL") > 1 }

func adviceOn(d rulewalk.Drop, w way) string {
	switch {
	case w.leaves:
		return "Accept it there. If pods are meant to be kept in, accept just the probe, which never leaves the node: to " + w.to.String()
	case strings.HasSuffix(d.Table, "firewalld"):
		return "Add the cluster's pod ranges to firewalld's zone trusted, and reload; doctor prints the commands"
	case d.InForward():
		return "Accept traffic from and to the pod ranges above that, or check that firewall.acceptForward is on"
	}
	return "Accept traffic from and to the pod ranges there; an accept in another table cannot undo a drop"
}
