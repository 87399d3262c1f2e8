// Package version knows which build this is.
package version

import "runtime/debug"

// Linked is set by the executable, from the linker's -X main.version.
var Linked string

// String returns the version; go install gives one through the build info.
func String() string {
	if Linked != "" {
		return Linked
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "unknown"
}
