package lab

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/vishvananda/netlink"
)

// Snapshot is a node's state as sorted lines, each starting with its kind:
// link, addr, route, rule, neigh, fdb, qdisc, sysctl, nft, iptables, ipset or
// file. What the kernel makes up or learns (indexes, counters, link-local
// addresses, veth MACs, learned neighbours, refused sources) is left out.
type Snapshot []string

func (s Snapshot) String() string { return strings.Join(s, "\n") }

// Matching returns the lines that match a regular expression.
func (s Snapshot) Matching(pattern string) Snapshot {
	re := regexp.MustCompile(pattern)
	return slices.DeleteFunc(slices.Clone(s), func(line string) bool { return !re.MatchString(line) })
}

// Without returns the lines that do not match a regular expression.
func (s Snapshot) Without(pattern string) Snapshot {
	return slices.DeleteFunc(slices.Clone(s), regexp.MustCompile(pattern).MatchString)
}

// Equal returns nil, or an error with the missing (-) and the extra (+) lines.
func (s Snapshot) Equal(want Snapshot) error {
	var diff []string
	for _, line := range want {
		if !slices.Contains(s, line) {
			diff = append(diff, "- "+line)
		}
	}
	for _, line := range s {
		if !slices.Contains(want, line) {
			diff = append(diff, "+ "+line)
		}
	}
	if diff == nil {
		return nil
	}
	return fmt.Errorf("the state differs:\n%s", strings.Join(diff, "\n"))
}

// Snapshot returns Kernel and Files.
func (n *Node) Snapshot() Snapshot {
	n.Lab.T.Helper()
	return slices.Concat(n.Kernel(), n.Files())
}

var (
	learned  = regexp.MustCompile(`^add k3snet-refused|fe80::|ff00::/8|^(local|broadcast|anycast) .* table local|^qdisc (noqueue|fq_codel|pfifo_fast|fq|mq) 0:|^qdisc .* k3snet-probe `)
	volatile = regexp.MustCompile(`^\d+: +|\\? +valid_lft.*| (linkdown|tentative|pref medium)| (expires|refcnt|initval) \S+|\[\d+:\d+\]`)
	history  = regexp.MustCompile(`/k3snet/\.?(warned|proven)\.json`)
	handle   = regexp.MustCompile(`^(qdisc \S+) 8[0-9a-f]{3}:`)
)

// Kernel returns the state of the host's network namespace.
func (h *Host) Kernel() Snapshot {
	h.Lab.T.Helper()
	s := h.links()
	// Listing a legacy table creates it, so only those that exist are asked for.
	kind, position := "", 0
	var scope []string
	for line := range strings.Lines(h.Sh(`
		echo @addr; ip -o addr
		echo @route; ip -o -4 route show table all; ip -o -6 route show table all
		echo @rule; ip -4 rule | sed 's/^/4 /'; ip -6 rule | sed 's/^/6 /'
		echo @neigh; ip neigh show nud permanent
		echo @fdb; bridge fdb | grep ' dst ' || true
		echo @qdisc; tc qdisc
		echo @sysctl; cd /proc/sys; grep -sH . net/ipv4/ip_forward net/ipv6/conf/all/forwarding net/bridge/bridge-nf-call-ip*tables \
			net/ipv4/conf/all/rp_filter net/ipv4/conf/*/route_localnet net/ipv6/conf/eth0/accept_ra || true
		echo @nft; %s -s list ruleset 2>/dev/null
		echo @iptables
		if grep -qs . /proc/net/ip_tables_names; then iptables-legacy-save; fi
		if grep -qs . /proc/net/ip6_tables_names; then echo '*6'; ip6tables-legacy-save; fi
		echo @ipset; ipset save 2>/dev/null || true`, Need(h.Lab.T, "nft"))) {
		line = strings.Join(strings.Fields(line), " ")
		switch {
		case line == "" || line[0] == '#':
		case line[0] == '@' && !strings.ContainsAny(line, " ,"):
			kind, scope = line[1:], nil
		case kind == "nft":
			// Each line names its table and chain, and its place there.
			if name, opens := strings.CutSuffix(line, " {"); opens && len(scope) < 2 {
				scope, position = append(scope, name), 0
				s = append(s, "nft "+strings.Join(scope, " "))
			} else if line == "}" && len(scope) > 0 {
				scope = scope[:len(scope)-1]
			} else if len(scope) < 2 || !strings.HasPrefix(scope[1], "set refused") {
				position++
				s = append(s, fmt.Sprintf("nft %s %03d: %s", strings.Join(scope, " "), position, line))
			}
		case kind == "iptables" && line == "*6":
			kind = "iptables6"
		case strings.HasPrefix(kind, "iptables"):
			if line[0] == '*' {
				scope, position = []string{line[1:]}, 0
			} else if line != "COMMIT" {
				position++
				s = append(s, fmt.Sprintf("%s %s %03d: %s", kind, scope[0], position, volatile.ReplaceAllString(line, "")))
			}
		case !learned.MatchString(line) || strings.Contains(line, "via fe80::"):
			s = append(s, kind+" "+handle.ReplaceAllString(volatile.ReplaceAllString(line, ""), "$1"))
		}
	}
	slices.Sort(s)
	return s
}

func (h *Host) links() (s Snapshot) {
	h.Lab.T.Helper()
	var links []netlink.Link
	h.Lab.Eventually("a whole list of links", func() error {
		return h.Do(func() (err error) { links, err = netlink.LinkList(); return err })
	})
	names := map[int]string{}
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, link := range links {
		a := link.Attrs()
		line := fmt.Sprintf("link %s %s mtu %d up %t master %q alias %q promisc %d gso %d",
			a.Name, link.Type(), a.MTU, a.Flags&net.FlagUp != 0, names[a.MasterIndex], a.Alias, a.Promisc, a.GSOMaxSize)
		switch link := link.(type) {
		case *netlink.Vxlan:
			line += fmt.Sprintf(" mac %s vni %d port %d local %v parent %q learning %t gbp %t",
				a.HardwareAddr, link.VxlanId, link.Port, link.SrcAddr, names[link.VtepDevIndex], link.Learning, link.GBP)
		case *netlink.Bridge:
			line += fmt.Sprintf(" mac %s", a.HardwareAddr)
		}
		s = append(s, line)
	}
	return s
}

// Files returns the node's own files with their modes, and their text or its
// hash. Directories, locks, sockets, what the runtime keeps and the daemon's notes of its health are left out.
func (n *Node) Files() (s Snapshot) {
	n.Lab.T.Helper()
	for _, root := range []string{n.Path("/"), filepath.Join(n.dir, "upper")} {
		// Files come and go while a daemon runs; one that went is not listed.
		_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
			name := strings.TrimPrefix(path, root)
			if slices.Contains([]string{"/run/netns", "/var/lib/cni/results", "/var/log"}, name) {
				return fs.SkipDir
			}
			if err != nil || !d.Type().IsRegular() || strings.HasSuffix(name, "lock") || history.MatchString(name) {
				return nil
			}
			if info, err := d.Info(); err == nil {
				s = append(s, fmt.Sprintf("file %s %o %s", name, info.Mode().Perm(), content(path, info)))
			}
			return nil
		})
	}
	slices.Sort(s)
	return s
}

func content(path string, info fs.FileInfo) string {
	if info.Size() > 1<<20 {
		return fmt.Sprintf("%d bytes", info.Size())
	}
	data, _ := os.ReadFile(path)
	if len(data) > 2000 || !utf8.Valid(data) {
		return fmt.Sprintf("sha256 %x", sha256.Sum256(data))
	}
	return strings.Join(strings.Fields(string(data)), " ")
}
