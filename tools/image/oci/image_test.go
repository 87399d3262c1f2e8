package oci

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSameInputGivesSameArchive(t *testing.T) {
	var archives [2][]byte
	for i := range archives {
		arch, err := ParseArch("arm")
		must(t, err)
		img, err := New(arch, nil, Files{"/a/b": {Data: []byte("b"), Mode: 0o644}, "/a/c": {Link: "b"}, "/d/e/f": {}})
		must(t, err)
		index, err := Index(img)
		must(t, err)
		manifest, err := index.IndexManifest()
		must(t, err)
		if got := manifest.Manifests[0].Platform.String(); got != "linux/arm/v7" {
			t.Errorf("the platform is %s", got)
		}
		file := filepath.Join(t.TempDir(), "image.tar")
		must(t, WriteArchive(file, "localhost/test:1", index))
		archives[i], err = os.ReadFile(file)
		must(t, err)
	}
	if !bytes.Equal(archives[0], archives[1]) {
		t.Error("two builds differ")
	}
}

func TestAMissingLibraryFailsTheBuild(t *testing.T) {
	dynamic, err := os.ReadFile("/usr/bin/env")
	must(t, err)
	err = Files{"/bin/link": {Link: "env"}, "/bin/env": {Data: dynamic}}.copyTo(Files{}, "/bin/link")
	if err == nil || !strings.Contains(err.Error(), "which no package holds") {
		t.Errorf("got %v", err)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
