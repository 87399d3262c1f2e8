// Package terminal prepares text for one.
package terminal

import (
	"fmt"
	"io"
	"strings"
	"unicode"
)

// Plain keeps text from the API or a pod from steering the terminal.
func Plain(s string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return ' '
		}
		return r
	}, s)
}

// PlainLines is Plain for text that has lines of its own.
func PlainLines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = Plain(line)
	}
	return strings.Join(lines, "\n")
}

// Say prints a message as PlainLines. It is for progress, which no failure to write should stop.
func Say(w io.Writer, format string, args ...any) {
	_, _ = fmt.Fprintln(w, PlainLines(fmt.Sprintf(format, args...)))
}
