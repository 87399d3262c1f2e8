package lab

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
)

// Run gives a program that is no test a T. It returns the exit code: 1 if f
// failed or had to skip.
func Run(name string, f func(T)) int {
	t := &programT{name: name}
	// Fatalf ends its goroutine, so each step gets one.
	step := func(g func()) {
		var wg sync.WaitGroup
		wg.Go(g)
		wg.Wait()
	}
	step(func() { f(t) })
	for _, cleanup := range slices.Backward(t.cleanups) {
		step(cleanup)
	}
	if t.failed {
		return 1
	}
	return 0
}

type programT struct {
	name     string
	failed   bool
	cleanups []func()
}

func (t *programT) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }
func (t *programT) Failed() bool     { return t.failed }
func (t *programT) Helper()          {}
func (t *programT) Name() string     { return t.name }

func (t *programT) Logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%s: %s\n", t.name, fmt.Sprintf(format, args...))
}

func (t *programT) Errorf(format string, args ...any) {
	t.failed = true
	t.Logf(format, args...)
}

func (t *programT) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *programT) Skipf(format string, args ...any) { t.Fatalf(format, args...) }
