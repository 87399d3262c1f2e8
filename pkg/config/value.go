package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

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
		return document.Int(s, 68, 65535)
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
