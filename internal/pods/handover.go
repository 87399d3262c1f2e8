package pods

import (
	"context"
	"errors"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// HandToFlannel makes sure that our pods are still deleted once flannel's
// conflist is in force: it has flannel's plugin pass their DEL on to ours.
// Converting their host ports and shaping instead would interrupt them.
func HandToFlannel(ctx context.Context) error {
	if !files.Exists(string(nodeLeases)) {
		return nil
	}
	// Under the lock, no DEL can slip between a lease and its new file.
	store, err := nodeLeases.Open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	leases, err := store.Leases()
	for _, owner := range leases {
		pod := leftovers.Pod(owner.ContainerID)
		if !isUnknown(owner) && !pod.HasState() {
			err = errors.Join(err, pod.Delegate())
		}
	}
	return err
}

// DisownBridge takes our alias off the bridge, so that an uninstall leaves it.
func DisownBridge(name string) error {
	links, err := rtnl.Dial()
	if err != nil {
		return err
	}
	defer links.Close()
	br, err := links.LinkByName(name)
	if rtnl.IsGone(err) {
		return nil
	}
	if err != nil || !bridge.IsOurs(br) {
		return err
	}
	return links.SetLink(br, rtnl.Alias(""))
}
