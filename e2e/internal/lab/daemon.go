package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// SourceFlag returns the flag that tells a daemon or command where the Nodes are.
func (l *Lab) SourceFlag() string {
	if l.API != nil {
		return "--kubeconfig=" + l.API.DaemonKubeconfig()
	}
	return "--nodes-file=" + l.NodesFile()
}

// LaunchDaemon starts the daemon and does not wait for it.
func (n *Node) LaunchDaemon() *Process {
	l := n.Lab
	l.T.Helper()
	var args []string
	if os.Getenv(raceVar) != "" && n.Release == nil {
		path, err := raceDaemon()
		l.Must(err)
		args = append(args, path)
	} else {
		args = append(args, n.Release.Binary(l.T, "k3snet-daemon"))
	}
	if !n.Bare {
		args = append(args, l.SourceFlag())
	}
	env := n.Env
	if !l.Options.CheckRollouts && n.Release == nil {
		env = append([]string{"FLANNELD_SKIP_ROLLOUT_CHECK=true"}, env...)
	}
	n.Daemon = n.Start(Cmd{Args: slices.Concat(args, n.Args), Env: env, Caps: n.Caps, Prepare: n.Prepare})
	return n.Daemon
}

// StartDaemon starts the daemon and waits until it is ready.
func (n *Node) StartDaemon() {
	n.Lab.T.Helper()
	n.LaunchDaemon()
	n.WaitReady()
}

// StartDaemons starts those that do not run, all at once, and waits until each is ready.
func (l *Lab) StartDaemons() {
	l.T.Helper()
	for _, n := range l.Nodes {
		if n.Daemon == nil || !n.Daemon.Running() {
			n.LaunchDaemon()
		}
	}
	for _, n := range l.Nodes {
		n.WaitReady()
	}
}

// StopDaemon sends SIGTERM and wants exit code 0.
func (n *Node) StopDaemon() {
	n.Lab.T.Helper()
	if err := n.Daemon.Stop(); err != nil {
		n.Lab.T.Fatalf("%s: the daemon, on SIGTERM: %v", n.Name, err)
	}
}

// KillDaemon sends SIGKILL, if there is a daemon.
func (n *Node) KillDaemon() {
	if n.Daemon != nil {
		n.Daemon.Kill()
	}
}

// RestartDaemon stops and starts the daemon. Any args replace Args.
func (n *Node) RestartDaemon(args ...string) {
	n.Lab.T.Helper()
	n.StopDaemon()
	if args != nil {
		n.Args = args
	}
	n.StartDaemon()
}

// Ready returns nil if /readyz gives 200, and else what it says.
func (n *Node) Ready() error {
	_, err := n.Get("http://127.0.0.1:9477/readyz")
	return err
}

// WaitReady waits for Ready.
func (n *Node) WaitReady() {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" is ready", func() error {
		if p := n.Daemon; p != nil && !p.Running() {
			n.Lab.T.Helper()
			n.Lab.T.Fatalf("%s: the daemon ended (%v): %s", n.Name, p.err, tail(p.Log(), 5))
		}
		return n.Ready()
	})
}

// WaitLog waits until the latest daemon has logged text.
func (n *Node) WaitLog(text string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" logs "+text, func() error {
		if !strings.Contains(n.Daemon.Log(), text) {
			return fmt.Errorf("the last line is: %s", tail(n.Daemon.Log(), 1))
		}
		return nil
	})
}

// Command runs "k3snet-daemon args..." on the node, as root with every capability.
func (n *Node) Command(args ...string) (Result, error) {
	n.Lab.T.Helper()
	return n.Exec(Cmd{Args: append([]string{n.Release.Binary(n.Lab.T, "k3snet-daemon")}, args...)})
}

// Status returns the JSON that the daemon serves on its socket.
func (n *Node) Status() (string, error) {
	return get("http://daemon/status", func(context.Context, string, string) (net.Conn, error) {
		return n.Dial("unix", "/run/k3snet/daemon.sock")
	})
}

// Get fetches a URL from the host. Any status but 200 gives an error beside the body.
func (h *Host) Get(url string) (string, error) { return get(url, h.DialContext) }

func get(url string, dial func(context.Context, string, string) (net.Conn, error)) (string, error) {
	client := http.Client{Timeout: slowerInVM(10 * time.Second), Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	resp, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, resp.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}

// ReadOnlySysctls is a Prepare that gives a process a container's view of /proc/sys and /sys.
func ReadOnlySysctls() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	for _, dir := range []string{"/proc/sys", "/sys"} {
		for _, flags := range []uintptr{unix.MS_BIND, unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY} {
			if err := mount(dir, dir, "", flags, ""); err != nil {
				return err
			}
		}
	}
	return nil
}
