package config

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/inet"
)

func publicAddress(ipv4 bool, other string) func(string) (netip.Addr, error) {
	return func(s string) (netip.Addr, error) {
		a, err := document.Addr(s)
		switch {
		case err != nil:
			return a, err
		case a.Is4() != ipv4:
			return a, fmt.Errorf("%s is an %s address; give it as %s", a, inet.FamilyOf(a), other)
		case a.IsLoopback():
			return a, fmt.Errorf("%s is a loopback address, which no peer can reach", a)
		}
		return a, nil
	}
}

func sourceAddress(s string) (netip.Addr, error) {
	a, err := document.Addr(s)
	if err == nil && !a.IsGlobalUnicast() {
		err = fmt.Errorf("%s is no address that the outside could answer", a)
	}
	return a, err
}

func prefixes(p *[]netip.Prefix, parse func(string) (netip.Prefix, error)) value {
	return commas(list(p, "CIDR", parse))
}

// reserved are the ranges that cannot hold pods.
var reserved = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("224.0.0.0/4"),
	netip.MustParsePrefix("::/127"), netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("ff00::/8"),
}

func podRange(s string) (netip.Prefix, error) {
	p, err := document.Prefix(s)
	if err != nil {
		return p, err
	}
	if i := slices.IndexFunc(reserved, p.Overlaps); i >= 0 {
		return p, fmt.Errorf("%s overlaps the reserved range %s, so it cannot hold pods", p, reserved[i])
	}
	if most := p.Addr().BitLen() - 2; p.Bits() > most {
		return p, fmt.Errorf("%s has no room for a gateway and a pod; the smallest range is a /%d", p, most)
	}
	return p, nil
}

func printable(s string) error {
	if !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return fmt.Errorf("%q holds an unprintable character", document.Shorten(s))
	}
	if len(s) > 4095 {
		return errors.New("longer than 4095 bytes")
	}
	return nil
}

func path(s string) (string, error) {
	if s == "" {
		return "", errors.New("needs a path")
	}
	return s, printable(s)
}

// maxPatterns bounds the size of a list's regular expressions together. Compiled,
// 4 KiB of repeats would take over 100 MiB.
const maxPatterns = 1 << 16

func patterns(p *[]string) value {
	size := 0
	v := list(p, "REGEXP", func(s string) (string, error) {
		if err := printable(s); err != nil {
			return "", err
		}
		if size <= maxPatterns {
			re, err := syntax.Parse(s, syntax.Perl)
			if err != nil {
				size += len(s)
				return "", err
			}
			size += max(len(s), spelledOut(re))
		}
		if size > maxPatterns {
			return "", fmt.Errorf("with their repeats spelled out, the expressions are longer than the limit of %d KiB", maxPatterns>>10)
		}
		return s, nil
	})
	v.clear = func() { *p, size = nil, 0 }
	return v
}

// spelledOut returns about the length that re would have without counted repeats.
func spelledOut(re *syntax.Regexp) int {
	size := len(re.Rune)
	for _, sub := range re.Sub {
		size += spelledOut(sub)
	}
	return max(size, 1) * max(re.Min, re.Max, 1)
}

var (
	bridgePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$`)
	otherDevices  = regexp.MustCompile(`^(lo|k3snet6?(\..*|-wg))$`)
	dnsLabel      = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	// A mistyped address must not pass for the name of an interface.
	addressLike   = regexp.MustCompile(`^[0-9.]+$|:|/`)
	prefixPattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)+/([A-Za-z0-9][A-Za-z0-9._-]*)?$`)
)

func bridgeName(s string) (string, error) {
	if !bridgePattern.MatchString(s) || s == "all" || s == "default" {
		return "", fmt.Errorf("%q is not a name for a bridge: 1 to 15 letters, digits, '.', '_' and '-'", document.Shorten(s))
	}
	if otherDevices.MatchString(s) {
		return "", fmt.Errorf("%q is the name of another device; choose one such as cni0", s)
	}
	return s, nil
}

func namespace(s string) (string, error) {
	if !dnsLabel.MatchString(s) {
		return "", fmt.Errorf("%q is not the name of a namespace: 1 to 63 lower-case letters, digits and inner '-'", document.Shorten(s))
	}
	return s, nil
}

func interfaceOrAddress(s string) (string, error) {
	if addressLike.MatchString(s) {
		a, err := document.Addr(s)
		return a.String(), err
	}
	// 127 is the length of the kernel's alternative names.
	if len(s) > 127 {
		return "", fmt.Errorf("%q is too long for the name of an interface", document.Shorten(s))
	}
	return s, printable(s)
}

func binds(p *[]string) value {
	v := list(p, "WHERE", func(s string) (string, error) {
		if strings.Contains(s, "/") {
			p, err := document.Prefix(s)
			return p.String(), err
		}
		if a, err := netip.ParseAddr(s); err == nil && a.IsUnspecified() {
			return a.String(), nil
		}
		if _, err := netip.ParseAddrPort(s); err == nil || strings.HasPrefix(s, "localhost:") {
			return "", fmt.Errorf("%q has a port, which is a setting of its own", document.Shorten(s))
		}
		return interfaceOrAddress(s)
	})
	return shorthands(v, map[string]string{"localhost": "127.0.0.1,::1", "all": "0.0.0.0,::"})
}

func hostPortAddresses(h *HostPorts) value {
	cidrs := list(&h.CIDRs, "WHERE", func(s string) (netip.Prefix, error) {
		if strings.Contains(s, "/") {
			return document.Prefix(s)
		}
		a, err := document.Addr(s)
		if err != nil {
			return netip.Prefix{}, fmt.Errorf("%q is not primary, all, an address or a CIDR", document.Shorten(s))
		}
		return inet.Single(a), nil
	})
	v := cidrs
	v.set = func(word string) error {
		if strings.EqualFold(word, "primary") {
			h.Primary = true
			return nil
		}
		return cidrs.set(word)
	}
	v.clear = func() { h.Primary, h.CIDRs = false, nil }
	v.get = func() []string {
		if h.Primary {
			return append([]string{"primary"}, cidrs.get()...)
		}
		return cidrs.get()
	}
	return shorthands(v, map[string]string{"all": "0.0.0.0/0,::/0"})
}

// annotationPrefix completes a prefix as flannel does.
func annotationPrefix(s string) (string, error) {
	prefix := s
	if !strings.Contains(prefix, "/") {
		prefix += "/"
	} else if !strings.HasSuffix(prefix, "/") && !strings.HasSuffix(prefix, "-") {
		prefix += "-"
	}
	domain, name, _ := strings.Cut(prefix, "/")
	if !prefixPattern.MatchString(prefix) || len(domain) > 253 || len(name+"public-ipv6-overwrite") > 63 {
		return "", fmt.Errorf("%q cannot start an annotation's key; "+
			"give a lower-case domain such as example.com or example.com/net", document.Shorten(s))
	}
	return prefix, nil
}

// apiURL does not repeat the text in its errors: it may hold a password.
func apiURL(s string) (string, error) {
	if !strings.Contains(s, "://") {
		s = "https://" + s
	}
	u, err := url.Parse(s)
	isHTTP := err == nil && (u.Scheme == "https" || u.Scheme == "http")
	switch {
	case !isHTTP || u.Hostname() == "" || printable(s) != nil:
		return "", errors.New("not a URL such as https://10.0.0.1:6443")
	case u.User != nil:
		return "", errors.New("the URL holds a login; put credentials in a kubeconfig")
	}
	return s, nil
}

// backend also takes flannel's and k3s's names, and explains those not offered.
func backend(p *Backend) value {
	v := choice(p, BackendVXLAN, BackendHostGW, BackendAuto, BackendWireGuard, BackendExternal)
	plain := v.set
	v.set = func(s string) error {
		switch name := strings.ToLower(s); name {
		case "wireguard-native":
			s = string(BackendWireGuard)
		case "alloc":
			s = string(BackendExternal)
		case "udp", "ipip":
			return fmt.Errorf("the %s backend is not offered; use vxlan", name)
		case "ipsec":
			return errors.New("the ipsec backend is not offered; use wireguard")
		case "extension", "tailscale", "tencent-vpc", "aws-vpc", "gce", "ali-vpc":
			return fmt.Errorf("the %s backend is not offered; use external, with the routes that 'k3snet-daemon routes' prints, or vxlan", name)
		case "none":
			return errors.New("none is not a backend; to leave the node alone, set the mode to disabled")
		}
		return plain(s)
	}
	return v
}
