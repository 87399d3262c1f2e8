package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"
)

func encode16(order binary.AppendByteOrder, s string) string {
	var b []byte
	for _, u := range utf16.Encode([]rune(s)) {
		b = order.AppendUint16(b, u)
	}
	return string(b)
}

func TestClean(t *testing.T) {
	const want = "a: é\n# 😀 \ufffd\n"
	for name, text := range map[string]string{
		"clean":            want,
		"BOM":              "\ufeff" + want,
		"CRLF":             strings.ReplaceAll(want, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(want, "\n", "\r"),
		"UTF-16LE":         encode16(binary.LittleEndian, "\ufeff"+want),
		"UTF-16BE":         encode16(binary.BigEndian, "\ufeff"+want),
		"UTF-16LE, no BOM": encode16(binary.LittleEndian, want),
		"UTF-16BE, no BOM": encode16(binary.BigEndian, want),
	} {
		if got, err := Clean([]byte(text), 100); err != nil || string(got) != want {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"ab\ncaf\xe9":            "line 2: byte 0xe9 is not UTF-8",
		"ab\n\x00\x00":           "line 2: NUL byte",
		"\xff\xfea":              "truncated UTF-16",
		"\xff\xfe\x3d\xd8":       "truncated UTF-16",
		"\xff\xfe\x00\xdea\x00":  "damaged or truncated UTF-16",
		"\xfe\xff\xd8\x3d\x00a":  "damaged or truncated UTF-16",
		strings.Repeat("a", 101): "limit of 100 bytes",
	} {
		if _, err := Clean([]byte(text), 100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestRead(t *testing.T) {
	if _, err := Read("/dev/zero", 1<<10); err == nil || err.Error() != "/dev/zero: larger than the limit of 1 KiB" {
		t.Errorf("endless file: got %v", err)
	}
	if _, err := Read(t.TempDir()+"/none", 10); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("missing file: got %v", err)
	}
	if _, err := Read(t.TempDir(), 10); err == nil || !strings.Contains(err.Error(), "is a directory") {
		t.Errorf("directory: got %v", err)
	}
}

func FuzzClean(f *testing.F) {
	f.Add([]byte("\xff\xfea\x00\r\x00\n\x00"))
	f.Add([]byte("\ufeffa\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		text, err := Clean(data, 1<<20)
		if err != nil {
			return
		}
		again, err := Clean(text, 2<<20)
		if err != nil || !bytes.Equal(again, text) || !utf8.Valid(text) || bytes.ContainsAny(text, "\r\x00") {
			t.Fatalf("%q gave %q, then %q, %v", data, text, again, err)
		}
	})
}
