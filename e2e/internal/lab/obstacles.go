package lab

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// HoldLock has a stopped process hold the flock on a file, until it is killed.
func (n *Node) HoldLock(path string) *Process {
	n.Lab.T.Helper()
	holder := n.Start(Cmd{Args: []string{Need(n.Lab.T, "flock"), path, "sh", "-c", "echo held; kill -STOP $$"}})
	n.Lab.Eventually("the lock on "+path+" is held", func() error {
		if log := holder.Log(); log != "held\n" {
			return errors.New("flock says: " + log)
		}
		return nil
	})
	return holder
}

// PutFIFO puts a named pipe that nobody writes at a path, at one stroke.
func (n *Node) PutFIFO(path string) {
	n.Lab.T.Helper()
	temp := filepath.Join(filepath.Dir(n.Path(path)), ".fifo.lab")
	n.Lab.Must(unix.Mkfifo(temp, 0o644))
	n.Lab.Must(os.Rename(temp, n.Path(path)))
}

// Paused runs f while the process is stopped.
func (p *Process) Paused(f func()) {
	p.Signal(unix.SIGSTOP)
	defer p.Signal(unix.SIGCONT)
	f()
}
