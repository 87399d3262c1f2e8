package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func (b *bench) procFile(p *lab.Process, name string) string {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.Pid, name))
	if err != nil {
		b.Fatalf("%v; it said:\n%s", err, p.Log())
	}
	return string(data)
}

// field returns the number that follows the first label in text.
func field(text, label string) (n float64) {
	_, rest, _ := strings.Cut(text, label)
	_, _ = fmt.Sscan(rest, &n)
	return n
}

// rss is in MiB.
func (b *bench) rss(p *lab.Process) float64 { return field(b.procFile(p, "status"), "VmRSS:") / 1024 }

// cpu returns the time used by a process, and by the children that it has waited for.
func (b *bench) cpu(p *lab.Process) time.Duration {
	const schedClock, tick = 2, 10 * time.Millisecond
	var own unix.Timespec
	if err := unix.ClockGettime(int32(^p.Pid<<3|schedClock), &own); err != nil {
		b.Fatalf("%v; it said:\n%s", err, p.Log())
	}
	_, stat, _ := strings.Cut(b.procFile(p, "stat"), ") ")
	used := time.Duration(own.Nano())
	for _, text := range strings.Fields(stat)[13:15] { // cutime, cstime
		ticks, _ := strconv.Atoi(text)
		used += time.Duration(ticks) * tick
	}
	return used
}

// pin keeps the calling thread on the last core that this process may use.
func pin() error {
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(os.Getpid(), &allowed); err != nil {
		return err
	}
	last := 8*int(unsafe.Sizeof(allowed)) - 1
	for !allowed.IsSet(last) {
		last--
	}
	one.Set(last)
	return unix.SchedSetaffinity(0, &one)
}
