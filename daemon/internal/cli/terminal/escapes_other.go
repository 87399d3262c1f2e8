//go:build !windows

package terminal

import "os"

func allowEscapes(*os.File) bool { return true }
