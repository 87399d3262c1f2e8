// Package document walks YAML or JSON strictly, and collects every fault with
// its line. Values are handed over as text, so 8472 and "8472" read the same
// and YAML's guesses about types never apply.
package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxFaults keeps the report on a thoroughly wrong file readable.
const maxFaults = 30

// Reader collects the faults of one file.
type Reader struct {
	// Name, if set, starts each message.
	Name string
	// FoldCase matches keys without regard to case.
	FoldCase bool
	// NoAliases refuses YAML's *name.
	NoAliases bool

	faults  []error
	omitted int
	// aliased is the size of all that aliases have stood for so far.
	aliased int
}

// Value is a place in a document.
type Value struct {
	// Path is the dotted list of keys that leads here.
	Path string
	// Line is that of the value's key, if it has one.
	Line int

	reader *Reader
	node   *yaml.Node
	offset int // lines of the file before the parsed text
}

// Err returns all faults so far, one a line.
func (r *Reader) Err() error {
	if r.omitted > 0 {
		return errors.Join(append(slices.Clone(r.faults), fmt.Errorf("and %d more", r.omitted))...)
	}
	return errors.Join(r.faults...)
}

// Full reports that further faults would only be counted.
func (r *Reader) Full() bool { return len(r.faults) >= maxFaults }

// Failf records a fault; line 0 stands for the whole file.
func (r *Reader) Failf(line int, format string, args ...any) {
	if r.Full() {
		r.omitted++
		return
	}
	r.faults = append(r.faults, errors.New(r.place(line)+fmt.Sprintf(format, args...)))
}

func (r *Reader) place(line int) string {
	var s string
	if r.Name != "" {
		s = r.Name + ": "
	}
	if line > 0 {
		s += "line " + strconv.Itoa(line) + ": "
	}
	return s
}

// Parse reads the one document in text, which follows the file's first offset
// lines and has been through package textfile.
func (r *Reader) Parse(text []byte, offset int) (Value, bool) {
	if CountValues(text) > maxValues {
		r.Failf(offset+1, "more than the limit of %d keys and values in one piece", maxValues)
		return Value{}, false
	}
	// YAML takes tabs between JSON's tokens, but not around the whole.
	if trimmed := bytes.TrimSpace(text); bytes.HasPrefix(trimmed, []byte("{")) {
		offset += bytes.Count(text[:bytes.IndexByte(text, '{')], []byte("\n"))
		text = trimmed
	}
	if bytes.Contains(text, []byte(`\/`)) && json.Valid(text) {
		text = []byte(jsonSlashes.Replace(string(text)))
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			r.syntaxError(err, text, offset)
			return Value{}, false
		}
		if len(doc.Content) == 0 || isNull(doc.Content[0]) {
			continue
		}
		if root != nil {
			r.Failf(offset+doc.Line, "a second document starts here; the file must hold only one")
			return Value{}, false
		}
		root = doc.Content[0]
	}
	if root == nil {
		r.Failf(0, "the file is empty")
		return Value{}, false
	}
	return Value{reader: r, node: root, offset: offset, Line: offset + root.Line}, true
}

// jsonSlashes removes the one common JSON escape that the YAML library lacks.
var jsonSlashes = strings.NewReplacer(`\\`, `\\`, `\/`, `/`)

var yamlError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)

func (r *Reader) syntaxError(err error, text []byte, offset int) {
	m := yamlError.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(m[1])
	line = max(line, 1)
	// The parser's line is where the construct began, or just past the fault.
	n := 0
	for l := range bytes.Lines(text) {
		n++
		if n > line+1 {
			break
		}
		if cause := likelyCause(string(l), text[0] == '{'); n >= line-1 && cause != "" {
			r.Failf(offset+n, "not valid YAML or JSON: %s", cause)
			return
		}
	}
	r.Failf(offset+line, "not valid YAML or JSON: %s", Shorten(m[2]))
}

// likelyCause names the faults that the parser's own words do not.
func likelyCause(line string, isJSON bool) string {
	content := strings.TrimLeft(line, " ")
	switch trimmed := strings.TrimSpace(line); {
	case trimmed == "" || trimmed[0] == '#':
	case strings.HasPrefix(trimmed, "```"):
		return "remove the Markdown fence"
	case strings.HasPrefix(trimmed, "//") || strings.HasPrefix(trimmed, "/*"):
		return "a comment starts with #"
	case strings.Contains(line, "\u00a0"):
		return "replace the no-break space with a plain one"
	case content[0] == '\t' && !isJSON:
		return "indent with plain spaces, not tabs"
	}
	return ""
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// IsNull reports a key with no value.
func (v Value) IsNull() bool { return isNull(v.node) }

// IsMap reports a value that has keys.
func (v Value) IsMap() bool { return v.node.Kind == yaml.MappingNode }

// Place names the file, line and key, for messages.
func (v Value) Place() string { return v.reader.place(v.Line) + v.Path }

// Failf records a fault at v.
func (v Value) Failf(format string, args ...any) {
	if v.Path != "" {
		format, args = "%s: "+format, append([]any{v.Path}, args...)
	}
	v.reader.Failf(v.Line, format, args...)
}

func (v Value) child(n *yaml.Node, path string, line int) (Value, bool) {
	c := Value{reader: v.reader, node: n, offset: v.offset, Path: path, Line: v.offset + line}
	if n.Kind == yaml.AliasNode {
		if v.reader.NoAliases {
			c.Failf("YAML aliases are not read here; write the value out")
			return c, false
		}
		c.node = n.Alias
		v.reader.aliased += len(c.node.Value)
		if v.reader.aliased > maxAliased {
			c.Failf("aliases stand for more than the limit of %d KiB of text", maxAliased>>10)
			return c, false
		}
	}
	tag := c.node.Tag
	custom := strings.HasPrefix(tag, "!") && !strings.HasPrefix(tag, "!!")
	if custom || tag == "!!binary" {
		c.Failf("the YAML tag %q is not read; write the plain value", Shorten(tag))
		return c, false
	}
	return c, true
}

// Fields calls visit for each key of a map, in the spelling of valid. Repeated
// keys are faults. So are keys not in valid, unless unknown is there to take
// them.
func (v Value) Fields(valid []string, visit, unknown func(key string, v Value)) {
	if v.IsNull() {
		return
	}
	if !v.IsMap() {
		v.Failf("found %s where keys are expected (%s)", v.describe(), Shorten(strings.Join(valid, ", ")))
		return
	}
	firstLine := make([]int, len(valid))
	for pair := range slices.Chunk(v.node.Content, 2) {
		key, line := strings.TrimSpace(pair[0].Value), pair[0].Line
		i := slices.IndexFunc(valid, func(s string) bool {
			return s == key || v.reader.FoldCase && strings.EqualFold(s, key)
		})
		at := v
		at.Line = v.offset + line
		switch {
		case i < 0 && v.reader.Full():
			v.reader.omitted++ // with no search for the key that was meant
		case i < 0 && unknown != nil:
			unknown(key, at)
		case i < 0:
			at.Failf("unknown key %q; %s", Shorten(key), Suggest(key, valid))
		case firstLine[i] != 0:
			at.Failf("key %q is repeated; it is first on line %d", valid[i], firstLine[i])
		default:
			firstLine[i] = at.Line
			path := valid[i]
			if v.Path != "" {
				path = v.Path + "." + path
			}
			if c, ok := v.child(pair[1], path, line); ok {
				visit(valid[i], c)
			}
		}
	}
}

// Items calls visit for each element of a list.
func (v Value) Items(visit func(Value)) {
	if v.IsNull() {
		return
	}
	if v.node.Kind != yaml.SequenceNode {
		v.Failf("found %s where a list is expected", v.describe())
		return
	}
	for _, n := range v.node.Content {
		if c, ok := v.child(n, v.Path, n.Line); ok {
			visit(c)
		}
	}
}

// Text returns a single value without the spaces around it; null is "".
func (v Value) Text() (string, bool) {
	if v.node.Kind != yaml.ScalarNode {
		v.Failf("found %s where a single value is expected", v.describe())
		return "", false
	}
	if v.IsNull() {
		return "", true
	}
	return strings.TrimSpace(v.node.Value), true
}

// Texts calls parse for each element of a list of single values, and records
// its errors. A single value stands for a list of one.
func (v Value) Texts(parse func(string) error) {
	one := func(v Value) {
		if text, ok := v.Text(); ok {
			if err := parse(text); err != nil {
				v.Failf("%v", err)
			}
		}
	}
	if v.node.Kind == yaml.ScalarNode && !v.IsNull() {
		one(v)
		return
	}
	v.Items(one)
}

// describe never quotes the value: it may be a secret in the wrong place.
func (v Value) describe() string {
	switch v.node.Kind {
	case yaml.MappingNode:
		return "keys"
	case yaml.SequenceNode:
		return "a list"
	}
	return "a single value"
}
