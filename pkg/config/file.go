package config

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"k3snet.io/k3snet/internal/document"
)

const (
	apiVersion = "k3snet.io/v1alpha1"
	fileKind   = "DaemonConfiguration"
)

// readVersioned applies the file of --config.
func (l *loader) readVersioned(name string, text []byte) {
	r := &document.Reader{Name: name}
	defer func() { l.fileFailed(r.Err()) }()
	root, ok := r.Parse(text, 0)
	if !ok {
		return
	}
	header := map[string]string{"apiVersion": apiVersion, "kind": fileKind}
	l.readSection(root, []string{"apiVersion", "kind"}, func(key string, v document.Value) {
		if got, ok := v.Text(); ok && got != header[key] {
			v.Failf("%q is not read by this version, which reads %q", document.Shorten(got), header[key])
		}
		delete(header, key)
	})
	for _, key := range []string{"apiVersion", "kind"} {
		if want, missing := header[key]; missing && root.IsMap() {
			r.Failf(0, "%s is missing; add \"%[1]s: %s\"", key, want)
		}
	}
}

// readSection applies the options under one map, and hands other the keys in
// extra.
func (l *loader) readSection(section document.Value, extra []string, other func(string, document.Value)) {
	prefix := section.Path
	if prefix != "" {
		prefix += "."
	}
	valid := slices.Clone(extra)
	for _, o := range l.options {
		rest, ok := strings.CutPrefix(o.key, prefix)
		if first, _, _ := strings.Cut(rest, "."); ok && !slices.Contains(valid, first) {
			valid = append(valid, first)
		}
	}
	section.Fields(valid, func(key string, v document.Value) {
		i := slices.IndexFunc(l.options, func(o option) bool { return o.key == v.Path })
		from := origin{v.Place(), rankFile}
		switch {
		case slices.Contains(extra, key):
			other(key, v)
		case i < 0:
			l.readSection(v, nil, nil)
		case v.IsNull():
			// A template's unset variable must not turn wireguard into vxlan.
			if d := strings.Join(l.options[i].get(), ", "); d != "" {
				v.Failf("has no value; give one, or remove the key to get the default (%s)", d)
			}
		case l.options[i].kind == kindList:
			l.set(v.Path, from, "")
			v.Texts(func(text string) error { return l.assign(l.options[i], from, text) })
		default:
			if text, ok := v.Text(); ok {
				l.set(v.Path, from, text)
			}
		}
	}, func(key string, v document.Value) {
		v.Failf("unknown key %q; %s", document.Shorten(key), l.suggestKey(prefix, key, valid))
	})
}

// suggestKey also recognises a key in the wrong section or spelling.
func (l *loader) suggestKey(prefix, key string, valid []string) string {
	if prefix == "wireguard." && strings.EqualFold(key, pskKey) {
		return `this file holds no secrets, so put the key in a file and name that in "pskFile"`
	}
	nearest, similar := document.Nearest(key, valid)
	if !strings.EqualFold(nearest, key) {
		var places []string
		for _, o := range l.options {
			if strings.EqualFold(key, o.flag) || strings.EqualFold(key, o.key) || strings.EqualFold(key, o.key[strings.Index(o.key, ".")+1:]) {
				place := fmt.Sprintf("%q at the top level", o.key)
				if section, leaf, nested := strings.Cut(o.key, "."); nested {
					place = fmt.Sprintf("%q under %q", leaf, section)
				}
				places = append(places, place)
			}
		}
		if len(places) > 0 {
			return "did you mean " + strings.Join(places, " or ") + "?"
		}
	}
	if !similar && prefix == "" && slices.Contains(netConfKeys, key) {
		return "it belongs in a net-conf.json, which --net-config-path reads"
	}
	return document.Suggest(key, valid)
}

// Marshal returns the versioned file that gives c, with the defaults spelled
// out. The Pod's name is left out, since it comes from the environment. An
// inline preshared key is an error: the file holds no secrets.
func (c Config) Marshal() ([]byte, error) {
	if c.WireGuard.PSK != "" {
		return nil, errors.New("the versioned file holds no secrets, so the PSK cannot go into it; " +
			"save the key in a file and add --wireguard-psk-file FILE")
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	root := &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{
		scalar("apiVersion"), scalar(apiVersion), scalar("kind"), scalar(fileKind),
	}}
	sections := map[string]*yaml.Node{}
	d := Default()
	defaults := d.options()
	for i, o := range c.options() {
		// An unused "node" section would only invite edits to a shared file.
		isDefault, isEmpty := slices.Equal(o.get(), defaults[i].get()), strings.Join(o.get(), "") == ""
		// The first release refuses the keys of later features.
		starts := func(prefix string) bool { return strings.HasPrefix(o.key, prefix) }
		if isDefault && (isEmpty || slices.ContainsFunc([]string{"node.", "networkPolicy", "multicast", "bgp."}, starts)) {
			continue
		}
		parent, key := root, o.key
		if section, leaf, nested := strings.Cut(o.key, "."); nested {
			if sections[section] == nil {
				sections[section] = &yaml.Node{Kind: yaml.MappingNode}
				root.Content = append(root.Content, scalar(section), sections[section])
			}
			parent, key = sections[section], leaf
		}
		parent.Content = append(parent.Content, scalar(key), o.node())
	}
	var buf bytes.Buffer
	encoder := yaml.NewEncoder(&buf)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(root), encoder.Close()); err != nil {
		return nil, err
	}
	return buf.Bytes(), nil
}

func scalar(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
}

func (v value) node() *yaml.Node {
	texts := v.get()
	switch v.kind {
	case kindText:
		return scalar(texts[0])
	case kindList:
		n := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for _, text := range texts {
			n.Content = append(n.Content, scalar(text))
		}
		return n
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Value: texts[0]}
}

// Redacted returns every setting as key=value on one line, for the log. It
// says whether there is a preshared key, but not what it is.
func (c Config) Redacted() string {
	var fields []string
	add := func(key, text string) {
		if text == "" || strings.Contains(text, " ") || printable(text) != nil {
			text = fmt.Sprintf("%q", text)
		}
		fields = append(fields, key+"="+text)
	}
	for _, o := range c.options() {
		add(o.key, strings.Join(o.get(), ","))
	}
	if c.Node.PodName != "" {
		add("pod", c.Node.PodNamespace+"/"+c.Node.PodName)
	}
	if c.WireGuard.PSK != "" {
		add("wireguard.psk", "REDACTED")
	}
	return strings.Join(fields, " ")
}
