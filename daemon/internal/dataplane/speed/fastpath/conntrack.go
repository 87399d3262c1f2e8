package fastpath

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
)

// Conntrack sees one packet a second of a flow with a permit. Unless these are
// on, it calls that packet, and the closing RST, invalid.
var relaxed = [...]string{"netfilter/nf_conntrack_tcp_be_liberal", "netfilter/nf_conntrack_tcp_ignore_invalid_rst"}

const savedPath = layout.RunDir + "/fast-path.json"

// saved is what it takes to undo relaxConntrack.
type saved struct {
	Version  int               `json:"version"`
	Sysctls  map[string]string `json:"sysctls"`
	PodCIDRs []netip.Prefix    `json:"podCIDRs"`
}

// readSaved returns version zero if nothing is saved. A damaged file stands for
// the kernel's defaults.
func readSaved() (saved, error) {
	data, err := files.Read(savedPath, files.MaxState)
	if files.Missing(err) {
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
func relaxConntrack(podCIDRs []netip.Prefix) error {
	s, err := readSaved()
	if err != nil {
		return err
	}
	changed := s.Version == 0
	if changed {
		s = saved{Version: 1, Sysctls: map[string]string{}}
		for _, name := range relaxed {
			s.Sysctls[name], err = sysctl.Get(name)
			if err != nil {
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
		data, _ := json.Marshal(s) // plain data cannot fail
		if err := files.Write(savedPath, data, 0o644); err != nil {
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

func restoreConntrack() error {
	s, err := readSaved()
	if err != nil || s.Version == 0 {
		return err
	}
	// Conntrack has lost track of the windows of the pods' open connections.
	// They would hang under the restored settings, so each stays relaxed.
	var conn nft.Conn
	defer conn.Close()
	err = conntrack.Relax(&conn, func(f conntrack.Flow) bool {
		return inet.Contains(s.PodCIDRs, f.Original.Source.Addr()) || inet.Contains(s.PodCIDRs, f.Reply.Source.Addr())
	})
	if err != nil {
		return fmt.Errorf("keeping the pods' connections valid in conntrack: %w", err)
	}
	for _, name := range relaxed {
		if value, ok := s.Sysctls[name]; ok {
			if _, err := sysctl.EnsureIfPresent(name, value); err != nil {
				return err
			}
		}
	}
	return files.Remove(savedPath)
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
