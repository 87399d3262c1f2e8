package fastpath

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/sysctl"
	"k3snet.io/k3snet/daemon/internal/underlay"
)

// Conntrack sees one packet a second of a leased flow. Unless these are on, it
// calls that packet, and the closing RST, invalid.
var relaxed = [...]string{"netfilter/nf_conntrack_tcp_be_liberal", "netfilter/nf_conntrack_tcp_ignore_invalid_rst"}

const savedName = "fast-path.json"

// saved is what it takes to undo relaxConntrack.
type saved struct {
	Version  int               `json:"version"`
	Sysctls  map[string]string `json:"sysctls"`
	PodCIDRs []netip.Prefix    `json:"podCIDRs"`
}

// readSaved returns version zero if nothing is saved. A damaged file stands for
// the kernel's defaults.
func readSaved(dir string) (saved, error) {
	data, err := os.ReadFile(filepath.Join(dir, savedName))
	if errors.Is(err, fs.ErrNotExist) {
		return saved{}, nil
	} else if err != nil {
		return saved{}, err
	}
	var s saved
	if json.Unmarshal(data, &s) != nil || s.Version == 0 || len(s.Sysctls) == 0 {
		return saved{
			Version: 1, Sysctls: map[string]string{relaxed[0]: "0", relaxed[1]: "0"},
			PodCIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")},
		}, nil
	}
	return s, nil
}

// relaxConntrack turns the two settings on, having saved what they were.
func relaxConntrack(dir string, podCIDRs []netip.Prefix) error {
	s, err := readSaved(dir)
	if err != nil {
		return err
	}
	changed := s.Version == 0
	if changed {
		s = saved{Version: 1, Sysctls: map[string]string{}}
		for _, name := range relaxed {
			if s.Sysctls[name], err = sysctl.Get(name); err != nil {
				return fmt.Errorf("reading conntrack's settings: %w", err)
			}
		}
	}
	for _, p := range podCIDRs {
		if !slices.Contains(s.PodCIDRs, p) {
			s.PodCIDRs, changed = append(s.PodCIDRs, p), true
		}
	}
	if changed {
		data, err := json.Marshal(s)
		if err == nil {
			err = renameio.WriteFile(filepath.Join(dir, savedName), data, 0o644, renameio.WithTempDir(dir))
		}
		if err != nil {
			return fmt.Errorf("saving conntrack's settings: %w", err)
		}
	}
	for _, name := range relaxed {
		if _, err := sysctl.Ensure(name, "1"); err != nil {
			return err
		}
	}
	return nil
}

// ConntrackRelaxed reports whether the settings that Apply turns on are on.
func ConntrackRelaxed() bool {
	return !slices.ContainsFunc(relaxed[:], func(name string) bool {
		value, _ := sysctl.Get(name)
		return value != "1"
	})
}

func restoreConntrack(dir string) error {
	s, err := readSaved(dir)
	if err != nil || s.Version == 0 {
		return err
	}
	if err := pardonConnections(s.PodCIDRs); err != nil {
		return fmt.Errorf("keeping the pods' connections valid in conntrack: %w", err)
	}
	for _, name := range relaxed {
		if value, ok := s.Sysctls[name]; ok {
			if _, err := sysctl.Ensure(name, value); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return os.Remove(filepath.Join(dir, savedName))
}

// pardonConnections keeps the pods' open TCP connections relaxed, one by one.
// Conntrack has lost track of their windows for good, so with the settings
// restored they would hang.
func pardonConnections(podCIDRs []netip.Prefix) error {
	isPod := func(ip net.IP) bool {
		a, _ := netip.AddrFromSlice(ip)
		return slices.ContainsFunc(podCIDRs, func(p netip.Prefix) bool { return p.Contains(a.Unmap()) })
	}
	flows, err := underlay.Retry(func() ([]*netlink.ConntrackFlow, error) {
		return netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_UNSPEC)
	})
	if err != nil {
		return err
	}
	for _, f := range flows {
		if f.Forward.Protocol != unix.IPPROTO_TCP || !isPod(f.Forward.SrcIP) && !isPod(f.Reverse.SrcIP) {
			continue
		}
		if err := pardon(f); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

func pardon(f *netlink.ConntrackFlow) error {
	// From linux/netfilter/nf_conntrack_tcp.h. The second is what RSTs are
	// checked by.
	const beLiberal, maxAckSet = 0x08, 0x20

	req := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK)
	req.AddData(&nl.Nfgenmsg{NfgenFamily: f.FamilyType, Version: nl.NFNETLINK_V0})
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	ips := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	if f.FamilyType == unix.AF_INET {
		ips.AddRtAttr(nl.CTA_IP_V4_SRC, f.Forward.SrcIP.To4())
		ips.AddRtAttr(nl.CTA_IP_V4_DST, f.Forward.DstIP.To4())
	} else {
		ips.AddRtAttr(nl.CTA_IP_V6_SRC, f.Forward.SrcIP)
		ips.AddRtAttr(nl.CTA_IP_V6_DST, f.Forward.DstIP)
	}
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(f.Forward.SrcPort))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(f.Forward.DstPort))
	req.AddData(tuple)

	info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
	tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
	valueAndMask := []byte{beLiberal, beLiberal | maxAckSet}
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, valueAndMask)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, valueAndMask)
	req.AddData(info)
	_, err := req.Execute(unix.NETLINK_NETFILTER, 0)
	return err
}

// readSysctls fills in the settings that follow the kernel's.
func readSysctls(s *settings) error {
	var established, closed, portMax uint32
	for name, into := range map[string][]any{
		"netfilter/nf_conntrack_tcp_timeout_established": {&established},
		"netfilter/nf_conntrack_tcp_timeout_close":       {&closed},
		"ipv4/ip_local_port_range":                       {&s.PortMin, &portMax},
	} {
		text, err := sysctl.Get(name)
		if err == nil {
			_, err = fmt.Sscan(text, into...)
		}
		if err != nil {
			return fmt.Errorf("reading net/%s: %w", name, err)
		}
	}
	ms := func(seconds uint32) uint32 { return min(seconds, math.MaxInt32/1000) * 1000 }
	s.EstablishedMS, s.CloseMS, s.PortRange = ms(established), ms(closed), portMax-s.PortMin
	return nil
}
