package cluster

import (
	"context"
	"fmt"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster/nodesfile"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// filePoll is how often the nodes file is looked at. Polling follows every way
// to replace a file, symlink swaps included, and costs one stat.
const filePoll = 250 * time.Millisecond

// File follows a nodes file.
type File struct {
	path   string
	self   string
	store  *Store
	loaded fileStamp
}

// NewFile returns a source that fills store. self names this node.
func NewFile(path string, store *Store, self string) *File {
	return &File{path: path, self: self, store: store}
}

// Load reads the file for the first time. It may be a pipe.
func (f *File) Load(ctx context.Context) error { return f.load(ctx, nodesfile.Read) }

// load leaves the last good list in the store if it fails.
func (f *File) load(ctx context.Context, read func(path string) ([]nodesfile.Entry, error)) error {
	f.loaded = f.stamp()
	// Nothing can interrupt the opening of a pipe, so it is left behind if ctx ends.
	var entries []nodesfile.Entry
	done := make(chan error, 1)
	go func() {
		var err error
		entries, err = read(f.path)
		done <- err
	}()
	select {
	case <-ctx.Done():
		return fmt.Errorf("reading %s: %w", f.path, context.Cause(ctx))
	case err := <-done:
		if err != nil {
			return err
		}
	}
	nodes := make([]*plan.Node, len(entries))
	for i, e := range entries {
		nodes[i] = f.node(e)
	}
	f.store.Replace(nodes)
	return nil
}

func (f *File) node(e nodesfile.Entry) *plan.Node {
	public := inet.PairOf(e.PublicAddresses...)
	n := &plan.Node{Name: e.Name, PodCIDRs: e.PodCIDRs, Internal: e.Addresses, External: e.PublicAddresses, Listed: true}
	n.Offer = &plan.Offer{
		Local:          inet.PairOf(e.Addresses...),
		Public:         inet.PairOf(append(public.List(), e.Addresses...)...),
		WireGuardKey:   e.WireGuardKey,
		WireGuardPorts: [2]int{e.WireGuardPort, e.WireGuardPort},
	}
	if n.Name == f.self {
		n.Own = &plan.Own{Overwrite: public}
	}
	return n
}

// Follow keeps the store current until ctx ends.
func (f *File) Follow(ctx context.Context) {
	tick := time.NewTicker(filePoll)
	defer tick.Stop()
	last := f.loaded
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		// Half a file can be valid, so wait until it has stopped changing.
		now := f.stamp()
		if now != f.loaded && now == last {
			f.store.SetErr(f.load(ctx, nodesfile.ReadRegular), false)
		}
		last = now
	}
}
