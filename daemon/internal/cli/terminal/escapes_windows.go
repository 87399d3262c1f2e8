package terminal

import (
	"os"

	"golang.org/x/sys/windows"
)

// A Windows console prints escape sequences as text until it is told otherwise.
func allowEscapes(f *os.File) bool {
	console := windows.Handle(f.Fd())
	var mode uint32
	return windows.GetConsoleMode(console, &mode) == nil &&
		windows.SetConsoleMode(console, mode|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING) == nil
}
