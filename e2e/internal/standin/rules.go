package main

import (
	"fmt"
	"os/exec"
	"strings"
)

// writeRules installs one family's forward and masquerade rules.
func writeRules(f family, nftables, masquerade, forward bool) error {
	names := strings.NewReplacer("NET", f.network.String(), "SUB", f.subnet.String(),
		"MULTICAST", f.pick("224.0.0.0/4", "ff00::/8"), "FAMILY", f.pick("ip", "ip6"), "TABLE", f.pick("flannel-ipv4", "flannel-ipv6"))
	if nftables {
		script := nftTables
		if forward {
			script += nftForward
		}
		if masquerade {
			script += nftMasquerade
		}
		return run(names.Replace(script), "nft", "-f", "-")
	}
	chain := func(table, hook, name, comment string, rules ...[2]string) error {
		iptables := f.pick("iptables", "ip6tables")
		script := fmt.Sprintf("*%s\n:%s - [0:0]\n", table, name)
		if run("", iptables, "-w", "-t", table, "-C", hook, "-m", "comment", "--comment", comment, "-j", name) == nil {
			script += fmt.Sprintf("-D %s -m comment --comment %q -j %s\n", hook, comment, name)
		}
		script += fmt.Sprintf("-A %s -m comment --comment %q -j %s\n", hook, comment, name)
		for _, r := range rules {
			script += fmt.Sprintf("-A %s %s -m comment --comment %q -j %s\n", name, names.Replace(r[0]), comment, r[1])
		}
		return run(script+"COMMIT\n", iptables+"-restore", "-w", "--noflush")
	}
	if masquerade {
		err := chain("nat", "POSTROUTING", "FLANNEL-POSTRTG", "flanneld masq",
			[2]string{"-m mark --mark 0x4000/0x4000", "RETURN"},
			[2]string{"-s SUB -d NET", "RETURN"},
			[2]string{"-s NET -d SUB", "RETURN"},
			[2]string{"! -s NET -d SUB", "RETURN"},
			[2]string{"-s NET ! -d MULTICAST", "MASQUERADE --random-fully"},
			[2]string{"! -s NET -d NET", "MASQUERADE --random-fully"})
		if err != nil {
			return err
		}
	}
	if !forward {
		return nil
	}
	return chain("filter", "FORWARD", "FLANNEL-FWD", "flanneld forward", [2]string{"-s NET", "ACCEPT"}, [2]string{"-d NET", "ACCEPT"})
}

const nftTables = `
add table ip flannel-ipv4
add table ip6 flannel-ipv6
`

const nftForward = `
add chain FAMILY TABLE forward { type filter hook forward priority filter; }
flush chain FAMILY TABLE forward
add rule FAMILY TABLE forward FAMILY saddr NET accept
add rule FAMILY TABLE forward FAMILY daddr NET accept
`

const nftMasquerade = `
add chain FAMILY TABLE postrtg { type nat hook postrouting priority srcnat; }
flush chain FAMILY TABLE postrtg
add rule FAMILY TABLE postrtg meta mark 0x4000 return
add rule FAMILY TABLE postrtg FAMILY saddr SUB FAMILY daddr NET return
add rule FAMILY TABLE postrtg FAMILY saddr NET FAMILY daddr SUB return
add rule FAMILY TABLE postrtg FAMILY saddr != SUB FAMILY daddr NET return
add rule FAMILY TABLE postrtg FAMILY saddr NET FAMILY daddr != MULTICAST masquerade fully-random
add rule FAMILY TABLE postrtg FAMILY saddr != NET FAMILY daddr NET masquerade fully-random
`

func run(input string, command ...string) error {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", command[0], err, out)
	}
	return nil
}
