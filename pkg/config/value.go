package config

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"k3snet.io/k3snet/internal/document"
)

// A value is a field of a Config, read and written as text.
type value struct {
	kind kind
	// arg stands for the value in help.
	arg string
	// set replaces a single value, or adds to a list.
	set   func(text string) error
	clear func()
	// get returns what set would take: one text, or one for each element.
	get func() []string
}

type kind int

const (
	kindText kind = iota
	kindBool
	kindNumber
	kindList
)

// maxList bounds the firewall rules and sockets that one setting can ask for.
const maxList = 1024

func single[T any](p *T, k kind, arg string, parse func(string) (T, error), format func(T) string) value {
	return value{
		kind: k,
		arg:  arg,
		set: func(text string) error {
			v, err := parse(text)
			if err == nil {
				*p = v
			}
			return err
		},
		clear: func() {},
		get:   func() []string { return []string{format(*p)} },
	}
}

func list[T comparable](p *[]T, arg string, parse func(string) (T, error)) value {
	return value{
		kind: kindList,
		arg:  arg,
		set: func(text string) error {
			if text == "" {
				return nil
			}
			v, err := parse(text)
			switch {
			case err != nil || slices.Contains(*p, v):
				return err
			case len(*p) == maxList:
				return fmt.Errorf("more than %d entries", maxList)
			}
			*p = append(*p, v)
			return nil
		},
		clear: func() { *p = nil },
		get: func() (texts []string) {
			for _, v := range *p {
				texts = append(texts, fmt.Sprint(v))
			}
			return texts
		},
	}
}

// commas lets one text hold several elements of a list.
func commas(v value) value {
	one := v.set
	v.set = func(text string) error { return document.Each(text, one) }
	return v
}

func boolean(p *bool) value { return single(p, kindBool, "", parseBool, strconv.FormatBool) }

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "t", "1", "yes", "on":
		return true, nil
	case "false", "f", "0", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", document.Shorten(text))
}

func number(p *int, arg string, low, high int) value {
	return single(p, kindNumber, arg, func(s string) (int, error) { return document.Int(s, low, high) }, strconv.Itoa)
}

func mtu(p *int) value {
	return single(p, kindNumber, "N", func(s string) (int, error) {
		if n, err := document.Int(s, 0, 0); err == nil {
			return n, nil
		}
		return document.Int(s, 576, 65535)
	}, strconv.Itoa)
}

func seconds(p *time.Duration) value {
	return single(p, kindText, "TIME", func(s string) (time.Duration, error) {
		d, err := time.ParseDuration(s)
		if n, errInt := document.Int(s, 0, 65535); errInt == nil {
			d, err = time.Duration(n)*time.Second, nil
		}
		if err != nil || d < 0 || d > 65535*time.Second || d%time.Second != 0 {
			return 0, fmt.Errorf("%q is not a time in whole seconds from 0s to 65535s", document.Shorten(s))
		}
		return d, nil
	}, time.Duration.String)
}

func text[T ~string](p *T, arg string, parse func(string) (T, error)) value {
	return single(p, kindText, arg, parse, func(v T) string { return string(v) })
}

func choice[T ~string](p *T, valid ...T) value {
	var names []string
	for _, v := range valid {
		names = append(names, string(v))
	}
	return text(p, strings.Join(names, "|"), func(s string) (T, error) {
		if v := T(strings.ToLower(s)); slices.Contains(valid, v) {
			return v, nil
		}
		return "", fmt.Errorf("%q is not one of %s", document.Shorten(s), strings.Join(names, ", "))
	})
}

// optional lets the empty text stand for the zero value.
func optional[T any](parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (zero T, _ error) {
		if s == "" {
			return zero, nil
		}
		return parse(s)
	}
}

func address(p *netip.Addr, parse func(string) (netip.Addr, error)) value {
	return single(p, kindText, "IP", optional(parse), func(a netip.Addr) string {
		if !a.IsValid() {
			return ""
		}
		return a.String()
	})
}

func publicAddress(ipv4 bool, other string) func(string) (netip.Addr, error) {
	return func(s string) (netip.Addr, error) {
		a, err := document.Addr(s)
		switch {
		case err != nil:
			return a, err
		case a.Is4() != ipv4:
			return a, fmt.Errorf("%s is an %s address; give it as %s", a, family(a), other)
		case a.IsLoopback():
			return a, fmt.Errorf("%s is a loopback address, which no peer can reach", a)
		}
		return a, nil
	}
}

func family(a netip.Addr) string {
	if a.Is4() {
		return "IPv4"
	}
	return "IPv6"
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

func pattern(s string) (string, error) {
	if err := printable(s); err != nil {
		return "", err
	}
	_, err := regexp.Compile(s)
	return s, err
}

var (
	bridgePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$`)
	// A mistyped address must not pass for the name of an interface.
	addressLike   = regexp.MustCompile(`^[0-9.]+$|:|/`)
	prefixPattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)+/([A-Za-z0-9][A-Za-z0-9._-]*)?$`)
)

func bridgeName(s string) (string, error) {
	if !bridgePattern.MatchString(s) || s == "all" || s == "default" {
		return "", fmt.Errorf("%q is not a name for a bridge: 1 to 15 letters, digits, '.', '_' and '-'", document.Shorten(s))
	}
	if s == "lo" || strings.HasPrefix(s, "k3snet.") || strings.HasPrefix(s, "k3snet6.") || s == "k3snet-wg" || s == "k3snet6-wg" {
		return "", fmt.Errorf("%q is the name of another device; choose one such as cni0", s)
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

// shorthands lets a word stand for several elements of a list.
func shorthands(v value, meaning map[string]string) value {
	one := v.set
	v.set = func(word string) error {
		if words, ok := meaning[strings.ToLower(word)]; ok {
			return document.Each(words, one)
		}
		return one(word)
	}
	return commas(v)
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
		return netip.PrefixFrom(a, a.BitLen()), nil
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
		return "", fmt.Errorf("%q cannot start an annotation's key; give a lower-case domain such as example.com or example.com/net", document.Shorten(s))
	}
	return prefix, nil
}

// apiURL does not repeat the text in its errors: it may hold a password.
func apiURL(s string) (string, error) {
	if !strings.Contains(s, "://") {
		s = "https://" + s
	}
	u, err := url.Parse(s)
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "https" && u.Scheme != "http" || printable(s) != nil:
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
