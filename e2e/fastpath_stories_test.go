package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/e2e/internal/stories"
)

func storyLab(t *testing.T, backend string) *lab.Lab {
	return lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, NoDaemon: true, Args: []string{"--backend=" + backend}})
}

func TestFastPathStories(t *testing.T) {
	t.Parallel()
	const atOnce = 100
	seed, count := envNumber(t, "K3SNET_STORIES_SEED", 1), envNumber(t, "K3SNET_STORIES", 2*atOnce)
	for i, backend := range []string{"vxlan", "host-gw"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			stories.New(storyLab(t, backend), storyLab(t, backend)).PlayRandom(uint64(seed+i*count/2), count/2, atOnce)
		})
	}
}

func TestFastPathHandsConnectionsBack(t *testing.T) {
	t.Parallel()
	stories.New(storyLab(t, "vxlan"), storyLab(t, "vxlan")).PlayHardest()
}
