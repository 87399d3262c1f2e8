package fastpath

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
)

// relax exempts the TCP connections of these pods from conntrack's sequence
// checks. They would hang where conntrack has lost its place in them.
func relax(podCIDRs []netip.Prefix) error {
	var conn nft.Conn
	defer conn.Close()
	err := conntrack.Relax(&conn, func(f conntrack.Flow) bool {
		return inet.Contains(podCIDRs, f.Original.Source.Addr()) || inet.Contains(podCIDRs, f.Reply.Source.Addr())
	})
	if err != nil {
		return fmt.Errorf("keeping the pods' connections valid in conntrack: %w", err)
	}
	return nil
}

// The first release turned these on for the whole node, and saved what they were.
var relaxed = [...]string{"netfilter/nf_conntrack_tcp_be_liberal", "netfilter/nf_conntrack_tcp_ignore_invalid_rst"}

const savedPath = layout.RunDir + "/fast-path.json"

type saved struct {
	Version  int               `json:"version"`
	Sysctls  map[string]string `json:"sysctls"`
	PodCIDRs []netip.Prefix    `json:"podCIDRs"`
}

// restoreSysctls undoes that. A damaged file stands for the kernel's defaults.
func restoreSysctls() error {
	data, err := files.Read(savedPath, files.MaxState)
	if files.Missing(err) {
		return nil
	} else if err != nil {
		return err
	}
	var s saved
	if json.Unmarshal(data, &s) != nil || s.Version == 0 || len(s.Sysctls) == 0 {
		s.Sysctls = map[string]string{relaxed[0]: "0", relaxed[1]: "0"}
		s.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
	}
	if err := relax(s.PodCIDRs); err != nil {
		return err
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
