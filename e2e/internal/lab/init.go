package lab

import (
	_ "embed"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

//go:embed init.sh
var nodeInit string

// startInit gives the node a process 1 with cgroups of its own.
func (n *Node) startInit(role string, env ...string) *Process {
	l := n.Lab
	l.T.Helper()
	n.WriteFile("/run/lab/init.sh", nodeInit)
	groups, err := newCgroups()
	l.T.Cleanup(func() {
		if err := groups.remove(); err != nil {
			l.T.Errorf("%s: %v", n.Name, err)
		}
	})
	l.Must(err)

	// The process waits at the gate until it is in its cgroups, which then
	// become the root of its cgroup namespace.
	l.Must(unix.Mkfifo(n.Path("/run/lab/gate"), 0o600))
	gate, err := os.OpenFile(n.Path("/run/lab/gate"), os.O_RDWR, 0)
	l.Must(err)
	n.own(gate)
	process := n.Start(Cmd{
		Args:       []string{"sh", "-ec", "read -r _ </run/lab/gate; exec " + Need(l.T, "unshare") + " --cgroup sh /run/lab/init.sh " + role},
		Env:        append(env, "CGROUPS="+groups.mounts()),
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
		// The clock and the modules are the machine's.
		Prepare: func() error {
			if role != "systemd" {
				return nil
			}
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_TIME, 0, 0, 0); err != nil {
				return err
			}
			return unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_MODULE, 0, 0, 0)
		},
	})
	l.T.Cleanup(process.Kill)
	l.Must(groups.add(process.Pid))
	_, err = gate.WriteString("\n")
	l.Must(err)
	return process
}

// Systemd is a real systemd on a node. It starts with no services, and with a
// /usr/local of its own.
type Systemd struct {
	node *Node
	pid  int
}

// StartSystemd boots systemd on the node.
func (n *Node) StartSystemd() *Systemd {
	l := n.Lab
	l.T.Helper()
	Need(l.T, "/lib/systemd/systemd")
	Need(l.T, "nsenter")
	n.WriteFile("/etc/hostname", n.Name+"\n")
	s := &Systemd{n, n.startInit("systemd").Pid}
	l.T.Cleanup(func() {
		if l.T.Failed() {
			log, _ := os.ReadFile(n.Path("/var/log/services.log"))
			l.T.Logf("%s: services\n%s", n.Name, tail(string(log), 40))
		}
	})
	l.Eventually("systemd runs on "+n.Name, func() error {
		_, err := s.Try("systemctl", "is-active", "multi-user.target")
		return err
	})
	return s
}

// Try runs a command as root's shell on that machine would, and returns all
// that it printed.
func (s *Systemd) Try(args ...string) (string, error) {
	r, err := s.node.Exec(Cmd{
		Args: append([]string{"nsenter", "--target", strconv.Itoa(s.pid), "--mount", "--pid", "--"}, args...),
		Env:  []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
	})
	return r.Stdout + r.Stderr, err
}

// Run is a Try that must succeed.
func (s *Systemd) Run(args ...string) string {
	s.node.Lab.T.Helper()
	out, err := s.Try(args...)
	s.node.Lab.Must(err)
	return out
}
