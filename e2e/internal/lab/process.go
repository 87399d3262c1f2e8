package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Cmd is a program to run on a host.
type Cmd struct {
	Args []string
	// Env is added to an environment that holds only PATH.
	Env   []string
	Stdin string
	// Caps, unless nil, are the only capabilities that it gets (unix.CAP_*).
	Caps []int
	// Prepare runs in the host's namespaces, on the thread that then forks. It
	// may unshare more, and mount.
	Prepare func() error
	// Cloneflags are new namespaces for the process.
	Cloneflags uintptr
}

// Process is a running program, which ends with its host. The end of its
// output is shown if the test fails, and a Go panic or race report in it fails
// the test.
type Process struct {
	Pid  int
	name string
	log  string
	proc *os.Process
	done chan struct{}
	err  error
}

// launch starts cmd in the host.
func (h *Host) launch(c Cmd, cmd *exec.Cmd) error {
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}, c.Env...)
	if c.Stdin != "" {
		cmd.Stdin = strings.NewReader(c.Stdin)
	}
	// Its own group keeps the terminal's signals away.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Cloneflags: c.Cloneflags}
	cmd.WaitDelay = 5 * time.Second
	return h.Do(func() error {
		if c.Prepare != nil {
			if err := c.Prepare(); err != nil {
				return err
			}
		}
		// On exec root gets its thread's bounding set. EINVAL ends the list.
		for bit := 0; c.Caps != nil; bit++ {
			if slices.Contains(c.Caps, bit) {
				continue
			}
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(bit), 0, 0, 0); errors.Is(err, unix.EINVAL) {
				break
			} else if err != nil {
				return fmt.Errorf("drop capability %d: %w", bit, err)
			}
		}
		return cmd.Start()
	})
}

// Result is what a finished command left.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Exec runs c to its end. The error, which quotes the output, is nil only for
// exit code 0. A command that takes five times Patience is killed.
func (h *Host) Exec(c Cmd) (Result, error) {
	var stdout, stderr strings.Builder
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := h.launch(c, cmd)
	if err == nil {
		timer := time.AfterFunc(5*Patience, func() { _ = cmd.Process.Kill() })
		err = cmd.Wait()
		timer.Stop()
	}
	r := Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
	if err != nil {
		err = fmt.Errorf("%s: %s: %w\n%s%s", h.Name, strings.Join(c.Args, " "), err, r.Stdout, r.Stderr)
	}
	return r, err
}

// Try runs a command and returns its standard output and then its errors.
func (h *Host) Try(args ...string) (string, error) {
	r, err := h.Exec(Cmd{Args: args})
	return r.Stdout + r.Stderr, err
}

// Run runs a command that must succeed and returns its standard output.
func (h *Host) Run(args ...string) string {
	h.Lab.T.Helper()
	r, err := h.Exec(Cmd{Args: args})
	h.Lab.Must(err)
	return r.Stdout
}

// Sh is Run for a shell script, made by fmt.Sprintf, that stops at an error.
func (h *Host) Sh(format string, args ...any) string {
	h.Lab.T.Helper()
	return h.Run("sh", "-ec", fmt.Sprintf(format, args...))
}

// NFT loads an nftables script, made by fmt.Sprintf.
func (h *Host) NFT(format string, args ...any) {
	h.Lab.T.Helper()
	_, err := h.Exec(Cmd{Args: []string{Need(h.Lab.T, "nft"), "-f", "-"}, Stdin: fmt.Sprintf(format, args...) + "\n"})
	h.Lab.Must(err)
}

// Start runs c in the background.
func (h *Host) Start(c Cmd) *Process {
	h.Lab.T.Helper()
	return h.start(c, h.Lab.Dir)
}

func (h *Host) start(c Cmd, logDir string) *Process {
	h.Lab.T.Helper()
	log, err := os.CreateTemp(logDir, h.Name+"-"+filepath.Base(c.Args[0])+"-*.log")
	h.Lab.Must(err)
	defer func() { _ = log.Close() }()
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Stdout, cmd.Stderr = log, log
	h.Lab.Must(h.launch(c, cmd))
	p := &Process{Pid: cmd.Process.Pid, name: strings.Join(c.Args, " "), log: log.Name(), proc: cmd.Process, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.processes = append(h.processes, p)
	return p
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	data, _ := os.ReadFile(p.log)
	return string(data)
}

// Running reports whether the process has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(s syscall.Signal) { _ = p.proc.Signal(s) }

// Wait waits up to Patience for the end, and returns nil for exit code 0.
func (p *Process) Wait() error {
	select {
	case <-p.done:
		return p.err
	case <-time.After(Patience):
		return fmt.Errorf("%s still runs after %v", p.name, Patience)
	}
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop() error {
	p.Signal(unix.SIGTERM)
	return p.Wait()
}

// Kill sends SIGKILL, to the process's children too, and waits.
func (p *Process) Kill() {
	if p.Running() {
		_ = unix.Kill(-p.Pid, unix.SIGKILL)
		p.Signal(unix.SIGKILL)
	}
	_ = p.Wait()
}

func (h *Host) checkLogs(t T) {
	for _, p := range h.processes {
		log := "\n" + p.Log()
		for _, sign := range []string{"\nWARNING: DATA RACE", "\npanic: ", "\nfatal error: "} {
			if at := strings.Index(log, sign); at >= 0 {
				t.Errorf("%s: %s:%s", h.Name, p.name, log[at:min(len(log), at+8000)])
				break
			}
		}
	}
}

func (h *Host) showLogs(t T) {
	// A host that restarts its daemon many times would drown the failure.
	for _, p := range h.processes[max(0, len(h.processes)-5):] {
		t.Logf("%s: %s\n%s", h.Name, p.name, tail(p.Log(), 40))
	}
}

func tail(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
