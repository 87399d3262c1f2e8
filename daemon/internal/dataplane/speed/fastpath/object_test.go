package fastpath

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
)

const rebuild = "run go generate ./daemon/internal/dataplane/speed/fastpath"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// builtFrom returns the hash of an object's sources, and its compiler's version.
func builtFrom(object []byte) (hash, clang string) {
	text := must(must(elf.NewFile(bytes.NewReader(object))).Section("sources").Data())
	hash, clang, _ = strings.Cut(strings.TrimRight(string(text), "\x00"), " ")
	return hash, clang
}

func TestObjectNamesItsSources(t *testing.T) {
	sum := sha256.New()
	for _, pattern := range []string{"bpf/build.sh", "bpf/*.c", "bpf/*.h"} {
		for _, name := range must(filepath.Glob(pattern)) {
			sum.Write(must(os.ReadFile(name)))
		}
	}
	if have, _ := builtFrom(object); have != fmt.Sprintf("%x", sum.Sum(nil)) {
		t.Fatal("bpf/fastpath.o was built from other sources: " + rebuild)
	}
}

func TestObjectIsWhatItsSourcesCompileTo(t *testing.T) {
	leaveOut := t.Skipf
	if os.Getenv("CI") == "true" {
		leaveOut = t.Fatalf
	}
	_, want := builtFrom(object)
	if version, err := exec.Command("clang", "-dumpversion").Output(); err != nil || strings.TrimSpace(string(version)) != want {
		leaveOut("left out: this needs clang %s, llvm-strip and libbpf's headers; found %q (%v)", want, version, err)
	}
	fresh := filepath.Join(t.TempDir(), "fastpath.o")
	if out, err := exec.Command("bpf/build.sh", fresh).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	// Type information varies with the system's headers; code and maps do not.
	describe := func(object []byte) map[string]string {
		spec := must(ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object)))
		out := map[string]string{}
		for name, p := range spec.Programs {
			for _, ins := range p.Instructions {
				out[name] += fmt.Sprintf("%v\n", ins)
			}
		}
		for name, m := range spec.Maps {
			out[name] = fmt.Sprint(m.Type, m.KeySize, m.ValueSize, m.MaxEntries, m.Flags)
		}
		return out
	}
	if !reflect.DeepEqual(describe(object), describe(must(os.ReadFile(fresh)))) {
		t.Fatal("bpf/fastpath.o differs from a fresh build: " + rebuild)
	}
}

func TestGoTypesMirrorC(t *testing.T) {
	spec := must(ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object)))
	for name, value := range map[string]any{
		"door": doorEntry{}, "tunnel": tunnel{}, "settings": settings{},
		"vtep_key": vtepKey{}, "vtep": vtep{}, "prefix": prefixKey{},
	} {
		var c *btf.Struct
		if err := spec.Types.TypeByName(name, &c); err != nil {
			t.Fatal(err)
		}
		if size := binary.Size(value); size != int(c.Size) {
			t.Errorf("struct %s has %d bytes in C and %d in Go", name, c.Size, size)
		}
		for i, typ := 0, reflect.TypeOf(value); i < typ.NumField() && typ.Field(i).Name != "_"; i++ {
			field, member := typ.Field(i), c.Members[i]
			if !strings.EqualFold(field.Name, strings.ReplaceAll(member.Name, "_", "")) || uint32(field.Offset) != member.Offset.Bytes() {
				t.Errorf("struct %s: C has %s at %d, Go has %s at %d", name, member.Name, member.Offset.Bytes(), field.Name, field.Offset)
			}
		}
	}
	if n := spec.Maps["doors"].MaxEntries; n != maxDoors {
		t.Errorf("C has %d doors, Go has %d", n, maxDoors)
	}
}
