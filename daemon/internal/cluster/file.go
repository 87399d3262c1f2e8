package cluster

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/cluster/nodesfile"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// filePoll is how often the nodes file is looked at. Polling follows every way
// to replace a file, symlink swaps included, and costs one stat.
const filePoll = 250 * time.Millisecond

// File follows a nodes file.
type File struct {
	path  string
	self  string
	store *Store
	read  fileStamp
}

type fileStamp struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

// NewFile returns a source that fills store. self names this node.
func NewFile(path string, store *Store, self string) *File {
	return &File{path: path, self: self, store: store}
}

func (f *File) stamp() fileStamp {
	var st unix.Stat_t
	if unix.Stat(f.path, &st) != nil {
		return fileStamp{}
	}
	return fileStamp{inode: st.Ino, size: st.Size, changed: st.Ctim}
}

// Load reads the file once. After an error the store keeps the last good list.
func (f *File) Load(context.Context) error {
	f.read = f.stamp()
	entries, err := nodesfile.Read(f.path)
	if err != nil {
		return err
	}
	nodes := make(map[string]*plan.Node, len(entries))
	for _, e := range entries {
		n := &plan.Node{Name: e.Name, PodCIDRs: e.PodCIDRs, Internal: e.Addresses, External: e.PublicAddresses, Listed: true}
		n.Offer = &plan.Offer{
			Local:          inet.PairOf(e.Addresses...),
			Public:         inet.PairOf(append(inet.PairOf(e.PublicAddresses...).List(), e.Addresses...)...),
			WireGuardKey:   e.WireGuardKey,
			WireGuardPorts: [2]int{e.WireGuardPort, e.WireGuardPort},
		}
		if n.Name == f.self {
			n.Own = &plan.Own{Overwrite: inet.PairOf(e.PublicAddresses...)}
		}
		nodes[n.Name] = n
	}
	f.store.replace(nodes)
	return nil
}

// Follow keeps the store current until ctx ends.
func (f *File) Follow(ctx context.Context) {
	tick := time.NewTicker(filePoll)
	defer tick.Stop()
	last := f.read
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		// Half a file can be valid, so wait until it has stopped changing.
		now := f.stamp()
		if now != f.read && now == last {
			if err := f.Load(ctx); err != nil {
				f.store.setErr(err)
			}
		}
		last = now
	}
}
