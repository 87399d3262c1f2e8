// Package textfile reads text as editors really save it, and returns it as
// UTF-8 with LF line ends and no byte order mark.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the cleaned text of a file of at most limit bytes. It may be a
// pipe, for which Read waits. Errors name the file.
func Read(path string, limit int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return read(f, limit)
}

// ReadRegular is Read for callers that must not wait: it refuses a pipe or a
// device.
func ReadRegular(path string, limit int) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	// Reading a directory fails by itself, and says so.
	if !info.Mode().IsRegular() && !info.IsDir() {
		return nil, fmt.Errorf("%s: not a regular file", path)
	}
	return read(f, limit)
}

func read(f *os.File, limit int) ([]byte, error) {
	path := f.Name()
	// The size is only a hint: pipes and devices report none.
	var buf bytes.Buffer
	if info, err := f.Stat(); err == nil {
		if info.Size() > int64(limit) && !info.IsDir() {
			return nil, fmt.Errorf("%s: %w", path, tooLarge(limit))
		}
		buf.Grow(int(min(info.Size(), int64(limit))) + bytes.MinRead)
	}
	if _, err := buf.ReadFrom(io.LimitReader(f, int64(limit)+1)); err != nil {
		return nil, err
	}
	text, err := Clean(buf.Bytes(), limit)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return text, nil
}

// Clean converts at most limit bytes of UTF-8 or UTF-16, with any line ends.
// It does not modify data, and returns data itself if that is clean already.
func Clean(data []byte, limit int) ([]byte, error) {
	if len(data) > limit {
		return nil, tooLarge(limit)
	}
	if utf16 := detectUTF16(data); utf16 != nil {
		// The decoder replaces what is damaged, so only the way back reveals it.
		text, _ := utf16.NewDecoder().Bytes(data)
		if back, _ := utf16.NewEncoder().Bytes(text); !bytes.Equal(back, data) {
			return nil, errors.New("damaged or truncated UTF-16; save the file as UTF-8")
		}
		data = text
	}
	// A tool that adds a mark does not always look for one first.
	for bom := []byte("\ufeff"); bytes.HasPrefix(data, bom); {
		data = data[len(bom):]
	}
	if bytes.IndexByte(data, '\r') >= 0 {
		data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
		data = bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
	}
	if i := bytes.IndexByte(data, 0); i >= 0 {
		return nil, fmt.Errorf("line %d: NUL byte: the file is damaged or is not text; save it as UTF-8", lineAt(data, i))
	}
	if !utf8.Valid(data) {
		_, i, _ := transform.Bytes(encoding.UTF8Validator, data)
		return nil, fmt.Errorf("line %d: byte %#x is not UTF-8; save the file as UTF-8", lineAt(data, i), data[i])
	}
	return data, nil
}

func tooLarge(limit int) error {
	switch {
	case limit%(1<<20) == 0:
		return fmt.Errorf("larger than the limit of %d MiB", limit>>20)
	case limit%(1<<10) == 0:
		return fmt.Errorf("larger than the limit of %d KiB", limit>>10)
	}
	return fmt.Errorf("larger than the limit of %d bytes", limit)
}

// detectUTF16 recognises UTF-16 by its mark, or by a first character in ASCII.
func detectUTF16(data []byte) encoding.Encoding {
	if len(data) < 2 {
		return nil
	}
	switch a, b := data[0], data[1]; {
	case a == 0xff && b == 0xfe, a != 0 && b == 0:
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case a == 0xfe && b == 0xff, a == 0 && b != 0:
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return nil
}

func lineAt(data []byte, offset int) int {
	return 1 + bytes.Count(data[:offset], []byte("\n"))
}
