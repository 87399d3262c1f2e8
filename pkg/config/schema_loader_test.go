package config

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"sigs.k8s.io/yaml"
)

// verdicts gives one setting to the chart's schema, through Helm's own validator, and to the loader, as the chart would write it.
type verdicts func(key string, v any) (schemaErr, loaderErr error)

func newVerdicts(t *testing.T) verdicts {
	schema, err := jsonschema.NewCompiler().Compile(schemaFile)
	if err != nil {
		t.Fatal(err)
	}
	return func(key string, v any) (schemaErr, loaderErr error) {
		for _, part := range slices.Backward(strings.Split(key, ".")) {
			v = object{part: v}
		}
		data, _ := json.Marshal(object{"config": v})
		values, _ := jsonschema.UnmarshalJSON(bytes.NewReader(data))
		file, _ := yaml.Marshal(v)
		// Contradictions between settings are the templates' to find.
		l := newLoader()
		l.Config = Default()
		l.readVersioned("", append([]byte("apiVersion: "+apiVersion+"\nkind: "+fileKind+"\n"), file...))
		if len(l.errs) > 0 {
			loaderErr = l.errs[0]
		}
		return schema.Validate(values), loaderErr
	}
}

// Whole values of every kind, of which the schema must judge each as the loader does.
var plainValues = []any{
	nil, true, false, -1, 0, 1, 2, 67, 68, 100, 101, 1500, 65535, 65536, 9_999_999, 10_000_000, 1 << 32, 1.5, "", "yes", "maybe", "tcp",
	"10.42.0.0/16", "10.42.0.0/33", "10.42.0.256/16", "fd00:42::/56", "192.0.2.300", "25s", "soon", []any{}, []any{[]any{}}, object{"a": 1},
}

func TestSchemaJudgesAsTheLoader(t *testing.T) {
	judge, c := newVerdicts(t), Default()
	for _, o := range c.options() {
		_, hasOwnForm := forms[o.key]
		_, hasForm := forms[o.arg]
		exact := hasOwnForm || hasForm || o.kind == kindText && strings.Contains(o.arg, "|")
		for _, v := range plainValues {
			if o.key == filledIn && v == nil {
				continue
			}
			schemaErr, loaderErr := judge(o.key, v)
			// A name may be a number, though not every number.
			_, isText := v.(string)
			isName := o.arg == "NAMESPACE" || o.key == "bridge"
			if schemaErr == nil && loaderErr != nil && exact && (isText || !isName) {
				t.Errorf("%s: the schema takes %#v, of which the loader says: %v", o.key, v, loaderErr)
			}
			if schemaErr != nil && loaderErr == nil && !slices.Contains(steering, o.key) {
				t.Errorf("%s: the loader takes %#v, of which the schema says: %v", o.key, v, schemaErr)
			}
		}
		for _, key := range []string{strings.ToUpper(o.key), strings.ToLower(o.key), o.key + "s", o.key + " ", " " + o.key} {
			v := any(strings.Join(o.get(), ","))
			if slices.Contains(steering, o.key) && o.kind == kindBool {
				v = false
			}
			if schemaErr, loaderErr := judge(key, v); (schemaErr == nil) != (loaderErr == nil) {
				t.Errorf("the key %q: the schema says %v, and the loader %v", key, schemaErr, loaderErr)
			}
		}
	}
}

func TestSchemaTakesEverySpellingThatTheLoaderTakes(t *testing.T) {
	words := strings.Fields(`true t yes on off no f 0 1 +1 -0 00 8472 8472.0 1400 as64512 25s 1m30s 1.5m 2000ms 0h all primary localhost eth1 br-0.x
		10.42.0.0/16 0.0.0.0/0 fd00:42::/56 ::/0 2001:db8::/128 192.0.2.1 ::ffff:192.0.2.1 2001:db8::1 kube-system example.com/net /a/b 64512:1 no-export
		192.0.2.1=64512 gateway6=as1@fd00::/8 gateway=1@10.0.0.0/8 https://10.0.0.1:6443`)
	judge, c, random := newVerdicts(t), Default(), rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	for _, o := range c.options() {
		if slices.Contains(steering, o.key) {
			continue
		}
		own := slices.DeleteFunc(slices.Concat(words, strings.Split(o.arg, "|")), func(word string) bool { return !o.takes(word) })
		spell := func() string {
			word := pick(own...)
			return pick("", "", " ", "\t") + pick(word, word, strings.ToUpper(word)) + pick("", "", " ", "\n")
		}
		taken := 0
		for range 60 {
			v := []any{spell(), spell(), spell() + pick(",", " ", ", ") + spell() + pick("", ","), []any{spell(), nil, "", spell()}}[random.IntN(4)]
			if schemaErr, loaderErr := judge(o.key, v); loaderErr == nil && schemaErr != nil {
				t.Errorf("%s: the loader takes %#v, of which the schema says: %v", o.key, v, schemaErr)
			} else if loaderErr == nil {
				taken++
			}
		}
		if taken < 10 {
			t.Errorf("%s: the loader took only %d of the spellings", o.key, taken)
		}
	}
}
