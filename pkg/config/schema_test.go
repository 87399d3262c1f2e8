package config

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"sort"
	"strconv"
	"strings"
	"testing"
)

const schemaFile = "../../conf/chart/values.schema.json"

type object = map[string]any

// The options' part of the chart's schema is generated. The rest is kept as it is.
func TestChartSchemaIsCurrent(t *testing.T) {
	text, err := os.ReadFile(schemaFile)
	var schema object
	if err == nil {
		err = json.Unmarshal(text, &schema)
	}
	if err != nil {
		t.Fatal(err)
	}
	schema["properties"].(object)["config"] = configSchema()
	switch want := []byte(layOut(schema, "") + "\n"); {
	case *update:
		if err := os.WriteFile(schemaFile, want, 0o644); err != nil {
			t.Fatal(err)
		}
	case !bytes.Equal(text, want):
		t.Errorf("%s is out of date; run: go test ./pkg/config -run Schema -update", schemaFile)
	}
}

// layOut writes JSON with a line for each value of the chart.
func layOut(v any, indent string) string {
	var line strings.Builder
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v)
	o, _ := v.(object)
	isLeaf := o["properties"] == nil && (o["type"] != nil || o["description"] != nil)
	if isLeaf || len(o) == 0 || line.Len() < 80 {
		return strings.TrimSpace(line.String())
	}
	var lines []string
	for _, key := range slices.Sorted(maps.Keys(o)) {
		lines = append(lines, fmt.Sprintf("%s  %q: %s", indent, key, layOut(o[key], indent+"  ")))
	}
	return "{\n" + strings.Join(lines, ",\n") + "\n" + indent + "}"
}

func configSchema() object {
	// The chart writes these two itself.
	top, sections := object{"apiVersion": object{}, "kind": object{}}, map[string]object{}
	c := Default()
	for _, o := range c.options() {
		section, leaf, nested := strings.Cut(o.key, ".")
		if !nested {
			top[o.key] = o.schema()
			continue
		}
		if sections[section] == nil {
			sections[section] = object{}
		}
		sections[section][leaf] = o.schema()
	}
	for name, keys := range sections {
		top[name] = onlyKeys(keys, "object", "null")
	}
	return onlyKeys(top, "object")
}

func onlyKeys(keys object, types ...string) object {
	// The loader trims a key.
	padded := fmt.Sprintf(`^(\s+(%s)\s*|(%[1]s)\s+)$`, strings.Join(slices.Sorted(maps.Keys(keys)), "|"))
	return object{"type": types, "properties": keys, "patternProperties": object{padded: object{}}, "additionalProperties": false}
}

// steering options decide on the pod's mounts and rights, so the chart takes them in one spelling only.
var steering = []string{"mode", "backend", "fastPath", "multicast", "networkPolicy", "networkPolicyAudit"}

// filledIn is the option that the templates give a value if it is null, as Helm does for a key of values.yaml.
const filledIn = "backend"

func anys(words []string) (list []any) {
	for _, word := range words {
		list = append(list, word)
	}
	return list
}

const (
	octetForm  = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	ipv4Form   = `(` + octetForm + `\.){3}` + octetForm
	ipv6Form   = `[\da-f]*:[\da-f]*:[\da-f:.]*`
	ipForm     = ipv4Form + `|` + ipv6Form
	cidrForm   = ipv4Form + `/(3[0-2]|[12]?\d)|` + ipv6Form + `/(12[0-8]|1[01]\d|[1-9]?\d)`
	numberForm = `[+-]?\d+(\.0)?`
)

// forms are the texts that a value can be, by its key or else by its placeholder in the help.
// A form takes all that the parser takes. One that is missing takes any text.
var forms = map[string]string{
	"":                  `true|t|1|yes|on|false|f|0|no|off`,
	"N":                 numberForm,
	"PORT":              numberForm,
	"LEVEL":             numberForm,
	"TIME":              numberForm + `|[+-]?([\d.]+([nuµμm]?s|m|h))+`,
	"IP":                ipForm,
	"CIDR":              cidrForm,
	"NAMESPACE":         `[a-z\d]([a-z\d-]*[a-z\d])?`,
	"ADDRESS=ASN":       `(gateway6?|` + ipForm + `)=(as)?\d+(@(` + cidrForm + `))?`,
	"bgp.asn":           `(as)?\d+`,
	"bridge":            `[a-z\d][\w.-]{0,14}`,
	"hostPortAddresses": `primary|all|` + ipForm + `|` + cidrForm,
}

// schema takes every way to write the option that the loader takes, which reads each value as text.
func (o option) schema() object {
	s := object{"description": o.help}
	isChoice := o.kind == kindText && strings.Contains(o.arg, "|")
	if slices.Contains(steering, o.key) {
		if s["type"] = "boolean"; isChoice {
			s["type"], s["enum"] = "string", strings.Split(o.arg, "|")
		}
		if o.key == filledIn {
			s["type"], s["enum"] = []string{"string", "null"}, append(anys(strings.Split(o.arg, "|")), nil)
		}
		return s
	}
	form, known := forms[o.key]
	if !known {
		form = forms[o.arg]
	}
	if isChoice {
		form = o.arg
	}
	one, types := object{}, []string{"string"}
	if low, high, ok := o.bounds(); ok {
		types = append(types, "integer")
		one["minimum"], one["maximum"] = low, high
		if low == 0 && !o.takes("1") {
			one["not"] = object{"type": "integer", "minimum": 1, "maximum": sort.Search(high, func(n int) bool { return n > 0 && o.takes(n) }) - 1}
		}
	}
	if o.takes("1.5") || form == "" || o.arg == "NAMESPACE" || o.key == "bridge" {
		one, types = object{}, []string{"string", "number"}
	}
	if o.takes(true) {
		types = append(types, "boolean")
	}
	switch {
	case form == "" && !o.takes(""):
		one["pattern"] = `\S`
	case form == "":
	case o.kind == kindList:
		one["pattern"] = `^[\s,]*((?i:` + form + `)([\s,]+|$))*$`
	case o.takes(""):
		one["pattern"] = `^\s*(?i:` + form + `)?\s*$`
	default:
		one["pattern"] = `^\s*(?i:` + form + `)\s*$`
	}
	if o.kind == kindList {
		item := maps.Clone(one)
		item["type"] = slices.Concat(types, []string{"null"})
		s["items"], types = item, append(types, "array")
	}
	if strings.Join(o.get(), "") == "" {
		types = append(types, "null")
	}
	maps.Copy(s, one)
	s["type"] = types
	return s
}

// takes asks the option's parser.
func (o option) takes(v any) bool {
	var scratch Config
	return find(scratch.options(), o.key).set(fmt.Sprint(v)) == nil
}

// bounds finds the least and the greatest whole number that the option takes.
func (o option) bounds() (low, high int, ok bool) {
	// Each range of numbers holds one of these.
	inside := slices.IndexFunc([]string{"1500", "1"}, func(text string) bool { return o.takes(text) })
	if inside < 0 {
		return 0, 0, false
	}
	from := []int{1500, 1}[inside]
	high = from + sort.Search(math.MaxUint32, func(n int) bool { return !o.takes(strconv.Itoa(from + n)) }) - 1
	if !o.takes(0) {
		low = sort.Search(from, func(n int) bool { return o.takes(n) })
	}
	return low, high, true
}
