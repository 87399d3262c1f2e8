package terminal

import (
	"io"
	"os"
	"strings"
	"testing"
)

func TestOnlyATerminalGetsColourAndProgress(t *testing.T) {
	pty, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer pty.Close()
	for _, c := range []struct {
		w                   io.Writer
		term, noColor, want string
	}{
		{pty, "xterm", "", "\x1b[31ma b\x1b[0m"},
		{pty, "xterm", "1", "a b"},
		{pty, "dumb", "", "a b"},
		{io.Discard, "xterm", "", "a b"},
	} {
		t.Setenv("TERM", c.term)
		t.Setenv("NO_COLOR", c.noColor)
		if got := PaletteFor(c.w).Paint(Red, "a\x1bb"); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
	var log strings.Builder
	progress := StartProgress(&log, "asking", 1)
	progress.Step()
	progress.End()
	if log.Len() > 0 {
		t.Errorf("off a terminal, progress printed %q", &log)
	}
}
