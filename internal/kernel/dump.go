package kernel

import "errors"

// DumpTries is how often a table is read while changes interrupt that.
const DumpTries = 20

// ErrInterrupted means that a table changed while it was read. Entries that come
// with this error are real, but may be repeated, and others missing.
var ErrInterrupted = errors.New("the kernel's table kept changing while it was read")

// Retry repeats a dump for as long as it fails with ErrInterrupted, up to DumpTries.
func Retry[T any](dump func() (T, error)) (result T, err error) {
	for range DumpTries {
		result, err = dump()
		if !errors.Is(err, ErrInterrupted) {
			break
		}
	}
	return result, err
}
