package routing

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
)

// HandshakeStore keeps the handshakes over a reboot. It is a part of its own, since a disk can block.
type HandshakeStore struct {
	// wanted is set while there is something to write.
	wanted atomic.Pointer[map[string]bool]
}

type storedHandshakes struct {
	Keys []string `json:"keys"`
}

func (*HandshakeStore) read() map[string]bool {
	var stored storedHandshakes
	files.ReadJSON(layout.HandshakesFile, &stored) // without it, each pair is tried anew
	shaken := map[string]bool{}
	for _, key := range stored.Keys {
		shaken[key] = true
	}
	return shaken
}

// Apply only warns, since the pods need none of this.
func (s *HandshakeStore) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	var err error
	if shaken := s.wanted.Swap(nil); shaken != nil {
		err = files.WriteJSON(layout.HandshakesFile, storedHandshakes{slices.Sorted(maps.Keys(*shaken))})
	} else if audit && !p.Network.Offer.Accepts(plan.Proving) && files.Exists(layout.HandshakesFile) {
		err = files.Remove(layout.HandshakesFile)
	}
	if err != nil {
		slog.Warn("cannot note which peers WireGuard has reached, so after a reboot they start in clear", "error", err)
	}
	return o
}

// Owned lists the file.
func (*HandshakeStore) Owned(context.Context) ([]kernel.Item, error) {
	return append(files.FileItem(layout.HandshakesFile), files.EmptyDir(layout.StateDir)), nil
}
