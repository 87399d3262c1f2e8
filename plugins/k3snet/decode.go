package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/textfile"
)

// maxConf bounds the configuration on standard input.
const maxConf = 1 << 20

// An object is a JSON object whose keys are compared without regard to case or
// surrounding space.
type object []member

type member struct {
	key   string
	value json.RawMessage
}

func (m member) isAny(keys ...string) bool {
	return slices.ContainsFunc(keys, func(key string) bool { return strings.EqualFold(m.key, key) })
}

// hasDomain is for a key such as cni.dev/valid-attachments, which is not a typing error.
func (m member) hasDomain() bool { return strings.ContainsAny(m.key, "./") }

func isEmptyObject(value json.RawMessage) bool {
	var o object
	return json.Unmarshal(value, &o) == nil && len(o) == 0
}

// encode returns the object as plain JSON.
func (o object) encode() string {
	members := make([]string, len(o))
	for i, m := range o {
		key, _ := json.Marshal(m.key)
		members[i] = string(key) + ":" + string(m.value)
	}
	return "{" + strings.Join(members, ",") + "}"
}

func readConf(stdin io.Reader) (object, error) {
	data, err := io.ReadAll(io.LimitReader(stdin, maxConf+1))
	if err != nil {
		return nil, failf(types.ErrIOFailure, "read the configuration: %v", err)
	}
	var conf object
	data, err = textfile.Clean(data, maxConf)
	if err == nil {
		err = json.Unmarshal(data, &conf)
	}
	if syntax := (*json.SyntaxError)(nil); errors.As(err, &syntax) {
		err = fmt.Errorf("line %d: %w", 1+bytes.Count(data[:syntax.Offset], []byte("\n")), err)
	}
	if err != nil {
		return nil, failf(types.ErrDecodingFailure, "the configuration on standard input: %v", err)
	}
	return conf, nil
}

func (o *object) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if start, err := decoder.Token(); err != nil || start == nil {
		return err
	} else if start != json.Delim('{') {
		return fmt.Errorf("%.40s is not a JSON object", data)
	}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return err
		}
		key, _ := token.(string)
		m := member{key: strings.TrimSpace(key)}
		if err := decoder.Decode(&m.value); err != nil {
			return err
		}
		*o = append(*o, m)
	}
	return nil
}

// has reports whether the key is there, even as null.
func (o object) has(key string) bool {
	for _, m := range o {
		if strings.EqualFold(m.key, key) {
			return true
		}
	}
	return false
}

// get decodes a key's value, and leaves into alone if it is absent or null.
func (o object) get(key string, into any) error {
	var value json.RawMessage
	for _, m := range o {
		if !strings.EqualFold(m.key, key) {
			continue
		}
		if value != nil && !bytes.Equal(value, m.value) {
			return failf(types.ErrInvalidNetworkConfig, "%s is given twice, as %.40s and %.40s", key, value, m.value)
		}
		value = m.value
	}
	if value == nil || string(value) == "null" {
		return nil
	}
	err := json.Unmarshal(value, into)
	if mismatch := (*json.UnmarshalTypeError)(nil); errors.As(err, &mismatch) {
		return failf(types.ErrInvalidNetworkConfig, "%s: a JSON %s does not belong in %.80s", key, mismatch.Value, value)
	} else if err != nil {
		return failf(types.ErrInvalidNetworkConfig, "%s: %v", key, err)
	}
	return nil
}

// text is a string without surrounding space.
type text string

func (t *text) UnmarshalJSON(data []byte) error {
	var s string
	if err := json.Unmarshal(data, &s); err != nil {
		return fmt.Errorf("%.40s is not a string", data)
	}
	*t = text(strings.TrimSpace(s))
	return nil
}

// scalar returns a value's text, quoted or not. It is empty for null.
func scalar(data []byte) string {
	var t text
	if t.UnmarshalJSON(data) == nil {
		return string(t)
	}
	return string(data)
}

// number is a whole number, quoted or not.
type number uint64

func (n *number) UnmarshalJSON(data []byte) error {
	s := scalar(data)
	v, err := strconv.ParseUint(s, 10, 64)
	// A runtime that passes the JSON through float64 writes 1e+09.
	if f, floatErr := strconv.ParseFloat(s, 64); err != nil && floatErr == nil && f >= 0 && f <= 1<<64 && f == math.Trunc(f) {
		v, err = uint64(min(f, 1<<63)), nil
	}
	if err != nil && string(data) != "null" {
		return fmt.Errorf("%.40s is not a whole number of 0 or more", data)
	}
	*n = number(v)
	return nil
}

// flag is true or false, quoted or not.
type flag bool

func (f *flag) UnmarshalJSON(data []byte) error {
	s := strings.ToLower(scalar(data))
	if s != "true" && s != "false" {
		return fmt.Errorf("%.40s is not true or false", data)
	}
	*f = s == "true"
	return nil
}

// address is an IP address. It may be empty, or have a prefix length, which is
// ignored.
type address netip.Addr

func (a *address) UnmarshalJSON(data []byte) error { return a.parse(scalar(data)) }

func (a *address) parse(s string) error {
	addr, err := netip.ParseAddr(s)
	if p, prefixErr := netip.ParsePrefix(s); prefixErr == nil {
		addr, err = p.Addr(), nil
	}
	if s != "" && (err != nil || addr.Zone() != "") {
		return fmt.Errorf("%.60q is not an IP address", s)
	}
	*a = address(addr.Unmap())
	return nil
}

// prefix is a range in CIDR notation.
type prefix netip.Prefix

func (p *prefix) UnmarshalJSON(data []byte) error {
	parsed, err := netip.ParsePrefix(scalar(data))
	if err != nil {
		return fmt.Errorf("%.60s is not a range such as 10.42.1.0/24", data)
	}
	*p = prefix(parsed)
	return nil
}

func prefixes(list []prefix) []netip.Prefix {
	var out []netip.Prefix
	for _, p := range list {
		out = append(out, netip.Prefix(p))
	}
	return out
}
