// Command bench measures k3snet, flannel and the limit side by side, in one
// interleaved run. See docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

type section struct {
	name, title string
	run         func(*bench)
}

var sections = []section{
	{"pods", "ADD and DEL, through libcni", benchPods},
	{"bridge", "A conflist for the reference bridge plugin, which stands in the second column", benchBridge},
	{"full", "A node that fills up with pods, dual stack", benchFullNode},
	{"nodes", "The daemon, against a real API server", benchNodes},
	{"peers", "The daemon, from a nodes file", benchPeers},
	{"heal", "Idling and healing", benchHeal},
	{"others", "Beside others' large tables", benchOthers},
	{"fast", "Pods on the fast path", benchFastPods},
	{"packets", "Packets across nodes, on one core", benchPackets},
	{"policy", "NetworkPolicy", benchPolicy},
}

// bench is what a section works with.
type bench struct {
	lab.T
	table
	quick   bool
	flannel lab.Flannel
	peer    string // the heading of the second column
	label   string
	start   time.Time
	shown   time.Time
}

func main() {
	var names []string
	for _, s := range sections {
		names = append(names, s.name)
	}
	only := flag.String("only", strings.Join(names, ","), "the sections to run")
	quick := flag.Bool("quick", false, "use tiny sizes, to try the benchmark itself")
	chart := flag.String("chart", "", "write a chart to this SVG `file`")
	flag.Parse()
	chosen := strings.Split(*only, ",")
	for _, name := range slices.Concat(chosen, flag.Args()) {
		if !slices.Contains(names, name) || flag.NArg() > 0 {
			fmt.Fprintf(os.Stderr, "bench: -only takes some of %s, and nothing may follow the flags\n", strings.Join(names, ","))
			os.Exit(2)
		}
	}
	// Threads that block in the kernel must not wait for a processor of Go's too.
	runtime.GOMAXPROCS(max(8, runtime.NumCPU()))
	lab.Main(func() int { return run(chosen, *quick, *chart) })
}

func run(chosen []string, quick bool, chart string) (code int) {
	var flannel lab.Flannel
	var kernel unix.Utsname
	_ = unix.Uname(&kernel)
	fmt.Printf("Linux %s, %d cores. Cells are the median [first and third quartile].\n", unix.ByteSliceToString(kernel.Release[:]), runtime.NumCPU())
	peer := "flannel"
	if !flannel.Real() {
		peer = "stand-in"
		fmt.Println("$K3SNET_PEER_BIN holds no flanneld. The stand-in is e2e/internal/standin over the reference plugins:\n" +
			"it has flannel's kernel state and plugin chain, and says nothing about flannel's daemon.")
	}
	if quick {
		fmt.Println("A quick run: its figures mean nothing.")
	}
	start := time.Now()
	var all []*row
	for i, s := range sections {
		if !slices.Contains(chosen, s.name) {
			continue
		}
		b := &bench{quick: quick, flannel: flannel, peer: peer, start: start, label: fmt.Sprintf("%d/%d %s", i+1, len(sections), s.name)}
		code |= lab.Run(s.name, func(t lab.T) {
			b.T = t
			s.run(b)
		})
		if onTerminal() {
			fmt.Fprint(os.Stderr, "\r\x1b[K")
		}
		fmt.Printf("\n%s\n\n%s", s.title, b.format(b.peer))
		all = append(all, b.rows...)
	}
	fmt.Printf("\nThe run took %v.\n", time.Since(start).Round(time.Second))
	if chart != "" {
		if err := os.WriteFile(chart, drawChart(all, peer), 0o644); err != nil {
			fmt.Fprintln(os.Stderr, "bench:", err)
			return 1
		}
	}
	return code
}

func onTerminal() bool {
	_, err := unix.IoctlGetTermios(int(os.Stderr.Fd()), unix.TCGETS)
	return err == nil
}

// progress rewrites a terminal's last line, and adds to a log now and then.
func (b *bench) progress(format string, args ...any) {
	line := fmt.Sprintf("[%v] %s: %s", time.Since(b.start).Round(time.Second), b.label, fmt.Sprintf(format, args...))
	switch since := time.Since(b.shown); {
	case onTerminal() && since > 200*time.Millisecond:
		fmt.Fprint(os.Stderr, "\r\x1b[K"+line)
	case since > 15*time.Second:
		fmt.Fprintln(os.Stderr, line)
	default:
		return
	}
	b.shown = time.Now()
}

// size returns full, or tiny in a quick run.
func (b *bench) size(full, tiny int) int {
	if b.quick {
		return tiny
	}
	return full
}

// floor returns the path of a program in ./floor, which make puts beside this one.
func (b *bench) floor(name string) string {
	self, err := os.Executable()
	path := filepath.Join(filepath.Dir(self), name)
	if err == nil {
		_, err = os.Stat(path)
	}
	if err != nil {
		b.Fatalf("%v; make bench builds it", err)
	}
	return path
}

// shuffled keeps a drift in the machine's speed from favouring one contender.
func shuffled[T any](list []T) []T {
	list = slices.Clone(list)
	rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
}

func ms(d time.Duration) float64 { return d.Seconds() * 1000 }
