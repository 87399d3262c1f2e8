// Package textfile reads text as editors really save it, and returns it as
// UTF-8 with LF line ends and no byte order mark.
package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"unicode/utf16"
	"unicode/utf8"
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
	if order := utf16Order(data); order != nil {
		var err error
		if data, err = fromUTF16(data, order); err != nil {
			return nil, err
		}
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
		i := firstInvalid(data)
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

// utf16Order recognises UTF-16 by its mark, or by a first character in ASCII.
func utf16Order(data []byte) binary.ByteOrder {
	if len(data) < 2 {
		return nil
	}
	switch a, b := data[0], data[1]; {
	case a == 0xff && b == 0xfe, a != 0 && b == 0:
		return binary.LittleEndian
	case a == 0xfe && b == 0xff, a == 0 && b != 0:
		return binary.BigEndian
	}
	return nil
}

func fromUTF16(data []byte, order binary.ByteOrder) ([]byte, error) {
	errDamaged := errors.New("damaged or truncated UTF-16; save the file as UTF-8")
	if len(data)%2 != 0 {
		return nil, errDamaged
	}
	text := make([]byte, 0, len(data)/2)
	for ; len(data) > 0; data = data[2:] {
		r := rune(order.Uint16(data))
		if utf16.IsSurrogate(r) {
			if data = data[2:]; len(data) == 0 {
				return nil, errDamaged
			}
			if r = utf16.DecodeRune(r, rune(order.Uint16(data))); r == utf8.RuneError {
				return nil, errDamaged
			}
		}
		text = utf8.AppendRune(text, r)
	}
	return text, nil
}

func firstInvalid(data []byte) int {
	for i := 0; ; {
		r, size := utf8.DecodeRune(data[i:])
		if r == utf8.RuneError && size <= 1 {
			return i
		}
		i += size
	}
}

func lineAt(data []byte, offset int) int {
	return 1 + bytes.Count(data[:offset], []byte("\n"))
}
