package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const cgroupPrefix = "k3snet-lab-"

// cgroups is one new group in each of the machine's hierarchies. They are the
// only thing of a lab that the kernel does not remove with the sandbox, so each
// is locked while in use, and a later run removes those that are not.
type cgroups []cgroup

type cgroup struct {
	fstype, mountpoint, options string
	dir                         *os.File
}

func newCgroups() (cgroups, error) {
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return nil, err
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var groups cgroups
	for line := range strings.Lines(string(mounts)) {
		m := strings.Fields(line)
		if !strings.HasPrefix(m[2], "cgroup") || !strings.HasPrefix(m[1], "/sys/fs/cgroup") {
			continue
		}
		g, parent := cgroup{fstype: m[2], mountpoint: m[1], options: m[3]}, m[1]
		// In v1 the group goes below our own, whose limits then hold. In v2
		// ours holds processes, so it cannot pass controllers on.
		for membership := range strings.Lines(string(memberships)) {
			f := strings.SplitN(strings.TrimSpace(membership), ":", 3)
			controller, _, _ := strings.Cut(f[1], ",")
			if _, err := os.Stat(m[1] + f[2]); err == nil && g.fstype == "cgroup" && slices.Contains(strings.Split(m[3], ","), controller) {
				parent = m[1] + f[2]
			}
		}
		if g.dir, err = makeCgroup(parent); err != nil {
			return groups, fmt.Errorf("make a cgroup in %s: %w", parent, err)
		}
		groups = append(groups, g)
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, err := os.ReadFile(filepath.Join(parent, name)); err == nil && g.fstype == "cgroup" {
				if err := os.WriteFile(filepath.Join(g.dir.Name(), name), value, 0); err != nil {
					return groups, err
				}
			}
		}
	}
	return groups, nil
}

func lockDir(path string, how int) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

func makeCgroup(parent string) (*os.File, error) {
	turn, err := lockDir(parent, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer func() { _ = turn.Close() }()
	old, _ := filepath.Glob(filepath.Join(parent, cgroupPrefix+"*"))
	for _, path := range old {
		if dir, err := lockDir(path, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			_, _ = removeCgroup(path), dir.Close()
		}
	}
	path, err := os.MkdirTemp(parent, cgroupPrefix)
	if err != nil {
		return nil, err
	}
	return lockDir(path, unix.LOCK_EX)
}

func removeCgroup(path string) error {
	entries, _ := os.ReadDir(path)
	for _, e := range entries {
		if e.IsDir() {
			_ = removeCgroup(filepath.Join(path, e.Name()))
		}
	}
	if err := unix.Rmdir(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove the cgroup %s: %w", path, err)
	}
	return nil
}

func (groups cgroups) add(pid int) error {
	for _, g := range groups {
		if err := os.WriteFile(filepath.Join(g.dir.Name(), "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
			return err
		}
	}
	return nil
}

// mounts returns a line of type, mount point and options for each hierarchy.
func (groups cgroups) mounts() string {
	var lines []string
	for _, g := range groups {
		lines = append(lines, g.fstype+" "+g.mountpoint+" "+g.options)
	}
	return strings.Join(lines, "\n")
}

func (groups cgroups) remove() (err error) {
	for _, g := range groups {
		err = errors.Join(err, poll(Patience, func() error { return removeCgroup(g.dir.Name()) }), g.dir.Close())
	}
	return err
}
