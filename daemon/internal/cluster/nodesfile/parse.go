package nodesfile

import (
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/textfile"
)

// MaxSize and maxValues leave room for 50,000 dual-stack nodes, and keep the time
// to refuse any file within seconds.
const (
	MaxSize   = 16 << 20
	maxValues = 500_000
)

// maxAddresses bounds one node's share of the firewall's sets.
const maxAddresses = 64

var nodeKeys = []string{"name", "addresses", "podCIDRs", "publicAddresses", "wireguardKey", "wireguardPort"}

// Read parses the file at path, which may be a pipe.
func Read(path string) ([]Entry, error) { return read(path, textfile.Read) }

// ReadRegular is Read, but refuses a pipe or a device instead of waiting for it.
func ReadRegular(path string) ([]Entry, error) { return read(path, textfile.ReadRegular) }

// read takes a list of nodes in YAML or JSON. It returns all of the list or
// an error, and a list with no nodes is an error: that is what a file looks
// like while it is being rewritten. Names are put in lower case and are
// unique; whether addresses and ranges clash is for the caller to judge.
func read(name string, readText func(path string, limit int) ([]byte, error)) ([]Entry, error) {
	text, err := readText(name, MaxSize)
	if err != nil {
		return nil, err
	}
	if document.CountValues(text) > maxValues {
		return nil, fmt.Errorf("%s: more than the limit of %d keys and values", name, maxValues)
	}
	r := &document.Reader{Name: name, NoAliases: true}
	var nodes []Entry
	lines := map[string]int{}
	add := func(v document.Value) {
		n := parseEntry(v)
		if first, ok := lines[n.Name]; ok && n.Name != "" {
			v.Failf("the name %q is repeated; it is first on line %d", n.Name, first)
			return
		}
		lines[n.Name] = v.Line
		nodes = append(nodes, n)
	}

	frame, batches := split(text)
	if root, ok := r.Parse(frame, 0); ok {
		root.Fields([]string{"nodes"}, func(_ string, list document.Value) { list.Items(add) }, nil)
	}
	for _, b := range batches {
		if r.Full() {
			break
		}
		if list, ok := r.Parse(b.list(), b.offset); ok {
			list.Path = "nodes"
			list.Items(add)
		}
	}
	if r.Err() == nil && len(nodes) == 0 {
		r.Failf(0, `no nodes are listed; "nodes" must hold at least this node`)
	}
	if err := r.Err(); err != nil {
		return nil, err
	}
	return nodes, nil
}

func parseEntry(entry document.Value) Entry {
	var n Entry
	var named, addressed bool
	addresses := func(list *[]netip.Addr) func(string) error {
		return func(word string) error {
			addressed = true
			a, err := document.Addr(word)
			switch {
			case err != nil:
				return err
			case a.IsLoopback():
				return fmt.Errorf("%s is a loopback address, which no peer can reach", a)
			case len(*list) == maxAddresses:
				return fmt.Errorf("more than %d addresses", maxAddresses)
			case !slices.Contains(*list, a):
				*list = append(*list, a)
			}
			return nil
		}
	}
	entry.Fields(nodeKeys, func(key string, v document.Value) {
		switch key {
		case "name":
			named = true
			n.Name = single(v, document.NodeName)
		case "addresses":
			words(v, addresses(&n.Addresses))
		case "publicAddresses":
			words(v, addresses(&n.PublicAddresses))
		case "podCIDRs":
			words(v, n.addPodCIDR)
		case "wireguardKey":
			if !v.IsNull() {
				n.WireGuardKey = single(v, inet.CanonicalKey)
			}
		case "wireguardPort":
			if !v.IsNull() {
				n.WireGuardPort = single(v, func(s string) (int, error) { return document.Int(s, 0, 65535) })
			}
		}
	}, nil)
	switch {
	case !entry.IsMap() && !entry.IsNull(): // Fields has said so
	case !named:
		entry.Failf(`this entry has no "name"`)
	case !addressed:
		entry.Failf(`node %q has no "addresses"`, n.Name)
	}
	return n
}

func (n *Entry) addPodCIDR(word string) error {
	p, err := document.Prefix(word)
	if err != nil {
		return err
	}
	if other := inet.First(n.PodCIDRs, inet.FamilyOf(p.Addr())); other.IsValid() {
		return fmt.Errorf("%s and %s are of one family; a node has at most one range of each", other, p)
	}
	n.PodCIDRs = append(n.PodCIDRs, p)
	return nil
}

func single[T any](v document.Value, parse func(string) (T, error)) (zero T) {
	text, ok := v.Text()
	if !ok {
		return zero
	}
	value, err := parse(text)
	if err != nil {
		v.Failf("%v", err)
	}
	return value
}

func words(v document.Value, parse func(string) error) {
	v.Texts(func(text string) error { return document.Each(text, parse) })
}
