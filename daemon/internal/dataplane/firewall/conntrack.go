package firewall

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/rtnl"
)

// staleFlows describes flows whose first packet met the wrong rules. NAT is
// decided once, so they stay broken for as long as their sender keeps trying.
type staleFlows struct {
	local []netip.Prefix
	// joined are ranges that were masqueraded before their node was known.
	joined []netipx.IPRange
	// unanswered is set after a time without the masquerade rule.
	unanswered bool
}

// ForgetStaleFlows deletes the connections that Apply's changes have made
// wrong. Call it once their routes are in place.
func (f *Firewall) ForgetStaleFlows() error {
	stale := f.stale
	if len(stale.joined) == 0 && !stale.unanswered {
		return nil
	}
	var b netipx.IPSetBuilder
	for _, r := range stale.joined {
		b.AddRange(r)
	}
	joined, _ := b.IPSet() // the ranges are valid

	// The library's own filter would hold the whole table in memory.
	var doomed [][]byte
	err := conntrackRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, make([]byte, 4)).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(body []byte) bool {
		fl := parseFlow(body)
		fromPod := slices.ContainsFunc(stale.local, func(p netip.Prefix) bool { return p.Contains(fl.src) })
		masqueraded := fl.replyDst != fl.src
		if fromPod && (masqueraded && joined.Contains(fl.replySrc) || !masqueraded && !fl.answered && stale.unanswered) {
			doomed = append(doomed, slices.Clone(body))
		}
		return true
	})
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("listing connections: %w", err)
	}
	for _, body := range doomed {
		_, err := conntrackRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, body).Execute(unix.NETLINK_NETFILTER, 0)
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("deleting a connection: %w", err)
		}
	}
	f.stale = staleFlows{}
	return nil
}

func conntrackRequest(operation, flags int, body []byte) *nl.NetlinkRequest {
	req := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	req.AddRawData(body)
	return req
}

type flow struct {
	src, replySrc, replyDst netip.Addr
	answered                bool
}

func parseFlow(body []byte) (fl flow) {
	const seenReply = 1 << 1
	for typ, value := range rtnl.Attributes(body, 4) {
		switch typ {
		case nl.CTA_TUPLE_ORIG:
			fl.src, _ = parseTuple(value)
		case nl.CTA_TUPLE_REPLY:
			fl.replySrc, fl.replyDst = parseTuple(value)
		case nl.CTA_STATUS:
			fl.answered = binary.BigEndian.Uint32(value)&seenReply != 0
		}
	}
	return fl
}

func parseTuple(tuple []byte) (src, dst netip.Addr) {
	for typ, addrs := range rtnl.Attributes(tuple, 0) {
		if typ != nl.CTA_TUPLE_IP {
			continue
		}
		for typ, value := range rtnl.Attributes(addrs, 0) {
			if a, _ := netip.AddrFromSlice(value); typ == nl.CTA_IP_V4_SRC || typ == nl.CTA_IP_V6_SRC {
				src = a
			} else {
				dst = a
			}
		}
	}
	return src, dst
}
