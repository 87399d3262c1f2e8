package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// privateDirs start empty on every node. What is written elsewhere under /etc
// and /opt stays on the node too, in an overlay.
var privateDirs = []string{"/run", "/var/lib", "/var/log", "/etc/cni", "/opt/cni"}

const defaultConfDir, defaultBinDir = "/etc/cni/net.d", "/opt/cni/bin"

// Node is a host with its own name and files, on which plugin and daemon run
// with their default paths.
type Node struct {
	*Host
	PodCIDRs []netip.Prefix
	// Entry holds further keys for the node's entry in the nodes file.
	Entry map[string]any

	// Args, Env and Caps apply at the daemon's next start. The lab adds
	// --nodes-file or --kubeconfig unless Bare is set. Nil Caps means all.
	Args []string
	Env  []string
	Caps []int
	Bare bool
	// Prepare is the daemon's Cmd.Prepare; see ReadOnlySysctls.
	Prepare func() error
	// Release, unless nil, has the k3snet-daemon that LaunchDaemon and Command run.
	Release *Release
	// ConfDir and BinDir are where the node's runtime looks for CNI configurations and plugins.
	ConfDir, BinDir string
	// Daemon is the latest daemon process, or nil.
	Daemon *Process

	dir    string
	listed bool
	podsMu sync.Mutex
	pods   []*Pod
	probes []*Pod // CheckTraffic's
}

// NodeOptions describe a node. The zero value is the next node on the LAN.
type NodeOptions struct {
	Name    string
	Network *Network
	// Addrs are like "192.168.77.5/24".
	Addrs     []string
	PodCIDRs  []string
	NoPodCIDR bool
	// Args are added to the lab's.
	Args     []string
	Entry    map[string]any
	NoDaemon bool
	Unlisted bool
}

// AddNode adds a node, lists it, starts its daemon and waits until that is ready.
func (l *Lab) AddNode(o NodeOptions) *Node {
	l.T.Helper()
	l.numbered++
	i := l.numbered
	if o.Name == "" {
		o.Name = fmt.Sprintf("n%d", i)
	}
	if o.Network == nil {
		o.Network = l.LAN
	}
	if o.Addrs == nil {
		o.Addrs = o.Network.hostAddrs(10+i, l.Options.Stack.Underlay())
	}
	if o.PodCIDRs == nil && !o.NoPodCIDR {
		o.PodCIDRs = only(l.Families(), fmt.Sprintf("10.42.%d.0/24", i), fmt.Sprintf("fd00:42:0:%x::/64", i))
	}
	n := &Node{
		Host:     l.AddHost(o.Name),
		PodCIDRs: prefixes(o.PodCIDRs),
		Entry:    map[string]any{},
		Args:     slices.Concat(l.Options.Args, o.Args),
		Env:      slices.Clone(l.Options.Env),
		Caps:     []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW},
		ConfDir:  defaultConfDir,
		BinDir:   defaultBinDir,
		dir:      filepath.Join(l.Dir, fmt.Sprintf("node%d", i)),
	}
	maps.Copy(n.Entry, o.Entry)
	l.Nodes = append(l.Nodes, n)
	n.boot()
	n.Plug(o.Network, "eth0", o.Addrs...)
	if !l.Options.NoPlugin {
		n.InstallPlugin(Binary(l.T, "k3snet"))
	}
	if !o.Unlisted && !l.Options.Unlisted {
		n.Register()
	}
	if !o.NoDaemon && !l.Options.NoDaemon {
		n.StartDaemon()
	}
	return n
}

func (n *Node) boot() {
	n.Lab.T.Helper()
	var mnt, uts *os.File
	n.Must(func() (err error) {
		if uts, err = unshare(unix.CLONE_NEWUTS, "uts"); err != nil {
			return err
		}
		if mnt, err = unshare(unix.CLONE_NEWNS, "mnt"); err != nil {
			return err
		}
		return errors.Join(unix.Sethostname([]byte(n.Name)), n.mountFiles())
	})
	n.mnt, n.uts = mnt, uts
	n.own(mnt)
	n.own(uts)
	n.Serve(Port)
}

func (n *Node) mountFiles() error {
	// A new sysfs shows this network namespace's links.
	if err := mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return err
	}
	for _, dir := range []string{"/etc", "/opt"} {
		upper := filepath.Join(n.dir, "upper", dir)
		if err := os.MkdirAll(upper, 0o755); err != nil {
			return err
		}
		// After a reboot the old mount may linger, and still hold its work directory.
		work, err := os.MkdirTemp(n.dir, "work")
		if err != nil {
			return err
		}
		if err := mount("overlay", dir, "overlay", 0, "index=off,lowerdir="+dir+",upperdir="+upper+",workdir="+work); err != nil {
			return err
		}
	}
	for _, dir := range privateDirs {
		if err := errors.Join(os.MkdirAll(n.Path(dir), 0o755), os.MkdirAll(dir, 0o755)); err != nil {
			return err
		}
		if err := mount(n.Path(dir), dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return errors.Join(os.MkdirAll("/etc/cni/net.d", 0o755), os.MkdirAll("/opt/cni/bin", 0o755), os.MkdirAll("/run/netns", 0o755))
}

// Path returns where the test itself finds a node's path under /run, /var/lib,
// /var/log, /etc/cni or /opt/cni.
func (n *Node) Path(path string) string { return filepath.Join(n.dir, "root", path) }

// Exists reports whether the node has such a file.
func (n *Node) Exists(path string) bool {
	return n.Do(func() error { _, err := os.Lstat(path); return err }) == nil
}

// WriteFile replaces a file of the node at one stroke, and makes its directory.
func (n *Node) WriteFile(path, text string) {
	n.Lab.T.Helper()
	under := func(dir string) bool { return strings.HasPrefix(filepath.Clean(path), dir+"/") }
	if !slices.ContainsFunc(slices.Concat(privateDirs, []string{"/etc", "/opt", scratch}), under) {
		n.Lab.T.Fatalf("%s is the machine's file, not the node's", path)
	}
	n.Must(func() error { return writeFile(path, []byte(text), 0o644) })
}

// InstallPlugin copies binaries to /opt/cni/bin.
func (n *Node) InstallPlugin(paths ...string) {
	n.Lab.T.Helper()
	for _, path := range paths {
		n.Lab.Must(copyBinary(path, n.Path("/opt/cni/bin/"+filepath.Base(path))))
	}
}

// PodCIDR returns the node's pod range of a family.
func (n *Node) PodCIDR(f Family) netip.Prefix { return pick(n.PodCIDRs, f) }

// Gateway returns the first host address of the node's pod range.
func (n *Node) Gateway(f Family) netip.Addr { return n.PodCIDR(f).Addr().Next() }

// Reboot cuts the power and boots again: processes, pods, kernel state and /run
// are gone, other files stay. It does not start the daemon.
func (n *Node) Reboot() {
	n.Lab.T.Helper()
	for _, p := range n.processes {
		p.Kill()
	}
	for _, p := range n.Pods() {
		p.Destroy()
	}
	for _, c := range n.nics {
		n.Lab.Must(n.disconnect(c))
	}
	n.close()
	n.mnt, n.uts, n.probes = nil, nil, nil
	n.Lab.Must(os.RemoveAll(n.Path("/run")))
	n.Lab.Must(n.makeNet())
	n.boot()
	for _, c := range n.nics {
		n.connect(c)
	}
}

// Register creates the Node object, or writes the node's entry in the nodes file.
func (n *Node) Register() {
	n.Lab.T.Helper()
	n.listed = true
	if n.Lab.API != nil {
		n.Lab.API.CreateNode(n.Object())
	} else {
		n.Lab.WriteNodesFile()
	}
}

// Unregister undoes Register. The node keeps running.
func (n *Node) Unregister() {
	n.Lab.T.Helper()
	n.listed = false
	if n.Lab.API != nil {
		n.Lab.API.DeleteNode(n.Name)
	} else {
		n.Lab.WriteNodesFile()
	}
}

// Remove kills the node's daemon, unregisters it and takes it out of Lab.Nodes.
func (n *Node) Remove() {
	n.Lab.T.Helper()
	n.KillDaemon()
	n.Unregister()
	n.Lab.Nodes = slices.DeleteFunc(slices.Clone(n.Lab.Nodes), func(m *Node) bool { return m == n })
}

// NodesFile returns the path of the file that all daemons follow.
func (l *Lab) NodesFile() string { return filepath.Join(l.Dir, "nodes", "nodes.yaml") }

// WriteNodesFile writes the registered nodes' Addrs, PodCIDRs and Entry.
func (l *Lab) WriteNodesFile() {
	l.T.Helper()
	text := "nodes:\n"
	for _, n := range l.Nodes {
		if !n.listed {
			continue
		}
		var addrs []netip.Addr
		for _, p := range n.Addrs {
			addrs = append(addrs, p.Addr())
		}
		entry := map[string]any{"addresses": addrs}
		if n.PodCIDRs != nil {
			entry["podCIDRs"] = n.PodCIDRs
		}
		maps.Copy(entry, n.Entry)
		text += "  - name: " + n.Name + "\n"
		for _, key := range slices.Sorted(maps.Keys(entry)) {
			value, err := json.Marshal(entry[key])
			l.Must(err)
			text += fmt.Sprintf("    %s: %s\n", key, value)
		}
	}
	l.Must(writeFile(l.NodesFile(), []byte(text), 0o644))
}
