package pods

import (
	"errors"
	"strings"

	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/state"
)

// HandToFlannel makes sure that our pods are still deleted once flannel's
// conflist is in force: it has flannel's plugin pass their DEL on to ours.
// Converting their host ports and shaping instead would interrupt them.
func HandToFlannel() error {
	if !state.Exists(string(nodeLeases)) {
		return nil
	}
	// Under the lock, no DEL can slip between a lease and its new file.
	store, err := nodeLeases.Open()
	if err != nil {
		return err
	}
	defer store.Close()
	leases, err := store.Leases()
	for _, owner := range leases {
		pod := flannel.Pod(owner.ContainerID)
		if !strings.HasPrefix(owner.ContainerID, unknownOwner) && !pod.HasState() {
			err = errors.Join(err, pod.Delegate())
		}
	}
	return err
}
