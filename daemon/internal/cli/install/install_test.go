package install

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/renameio/v2"

	"k3snet.io/k3snet/internal/kernel"
)

func TestKilledInstallersLeaveNoPile(t *testing.T) {
	dir := t.TempDir()
	plugin := filepath.Join(dir, pluginName)
	for _, name := range []string{".k3snet.new", ".k3snet.conf", loopbackName} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	pending, err := renameio.NewPendingFile(plugin, renameio.WithTempDir(dir))
	if err != nil {
		t.Fatal(err)
	}
	defer pending.Close()
	if got := kernel.Names(Owned(dir)); !slices.Equal(got, []string{filepath.Join(dir, ".k3snet.new"), pending.Name()}) {
		t.Errorf("before the update it owns %v", got)
	}
	if _, err := (Update{Files: []string{plugin}, binDir: dir, program: []byte("new")}).Write(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got := kernel.Names(Owned(dir)); !slices.Equal(got, []string{plugin}) {
		t.Errorf("after the update it owns %v", got)
	}
}
