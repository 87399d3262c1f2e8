package lab

import (
	"errors"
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
	t.run(t, f)
	if t.failed {
		return 1
	}
	return 0
}

// Attempt runs f, and its clean-ups, with a T whose failures are returned and
// fail no test. It is for labs that may well not work.
func Attempt(name string, f func(T)) error {
	t := &attemptT{programT: programT{name: name}}
	t.run(t, f)
	return t.err
}

type attemptT struct {
	programT
	err error
}

func (t *attemptT) Errorf(format string, args ...any) {
	t.err = errors.Join(t.err, fmt.Errorf(format, args...))
}

func (t *attemptT) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *programT) run(as T, f func(T)) {
	// Fatalf ends its goroutine, so each step gets one.
	step := func(g func()) {
		var wg sync.WaitGroup
		wg.Go(g)
		wg.Wait()
	}
	step(func() { f(as) })
	for _, cleanup := range slices.Backward(t.cleanups) {
		step(cleanup)
	}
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
