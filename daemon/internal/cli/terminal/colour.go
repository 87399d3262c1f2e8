package terminal

import (
	"io"
	"os"

	"golang.org/x/term"
)

// Colour is the number of one in an escape sequence.
type Colour string

// All have the same length, so a column stays aligned if each of its cells has one.
const (
	Default Colour = "39"
	Red     Colour = "31"
	Green   Colour = "32"
	Yellow  Colour = "33"
	Grey    Colour = "90"
)

// Palette colours text, or leaves it as it is.
type Palette struct{ on bool }

// PaletteFor returns one that colours if w is a terminal and NO_COLOR is not set.
func PaletteFor(w io.Writer) Palette { return Palette{steerable(w) && os.Getenv("NO_COLOR") == ""} }

// Paint returns Plain(text) in a colour.
func (p Palette) Paint(c Colour, text string) string {
	if !p.on {
		return Plain(text)
	}
	return "\x1b[" + string(c) + "m" + Plain(text) + "\x1b[0m"
}

// steerable reports whether w is a terminal that takes escape sequences.
func steerable(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" && allowEscapes(f)
}
