// Package oci builds container images with no container engine. The same
// input gives the same bytes.
package oci

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Arch is a processor architecture, under each of its names.
type Arch struct {
	Go      string
	variant string
	debian  string
	machine elf.Machine
}

// ParseArch looks an architecture up by Go's name for it.
func ParseArch(name string) (Arch, error) {
	for _, a := range []Arch{
		{"amd64", "", "amd64", elf.EM_X86_64},
		{"arm64", "", "arm64", elf.EM_AARCH64},
		{"arm", "v7", "armhf", elf.EM_ARM},
	} {
		if a.Go == name {
			return a, nil
		}
	}
	return Arch{}, fmt.Errorf("unknown architecture %q: use amd64, arm64 or arm", name)
}

// File is a regular file, or a symbolic link if Link is set.
type File struct {
	Data []byte
	Mode int64
	Link string
}

// Files is a layer, by absolute path. Directories are implied.
type Files map[string]File

// K3snet builds k3snet's image from the checkout at root, the two executables
// in binDir and the packages that FetchDebian put into debDir.
func K3snet(arch Arch, root, binDir, debDir string) (v1.Image, error) {
	base, err := IPTables(debDir)
	if err != nil {
		return nil, err
	}
	licence, err := os.ReadFile(filepath.Join(root, "LICENSE"))
	if err != nil {
		return nil, err
	}
	ours := Files{"/usr/share/doc/k3snet/LICENSE": {Data: licence, Mode: 0o644}}
	for _, name := range []string{"k3snet", "k3snet-daemon"} {
		file := filepath.Join(binDir, name)
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		program, err := elf.NewFile(bytes.NewReader(data))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		if program.Machine != arch.machine || program.Section(".interp") != nil {
			return nil, fmt.Errorf("%s is not a static executable for %s: build it with CGO_ENABLED=0 GOARCH=%[2]s", file, arch.Go)
		}
		ours["/usr/bin/"+name] = File{Data: data, Mode: 0o755}
	}
	if notices, err := os.ReadFile(filepath.Join(binDir, NoticesFile)); err == nil {
		ours["/usr/share/doc/k3snet/"+NoticesFile] = File{Data: notices, Mode: 0o644}
	} else if !os.IsNotExist(err) {
		return nil, err
	}
	return New(arch, []string{"/usr/bin/k3snet-daemon"}, base, ours)
}

// NoticesFile lies beside a release's executables, and holds the licences of
// the Go modules in them.
const NoticesFile = "THIRD-PARTY-LICENSES"

// New builds an image from layers, lowest first.
func New(arch Arch, entrypoint []string, layers ...Files) (v1.Image, error) {
	img := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	img, err := mutate.ConfigFile(img, &v1.ConfigFile{
		OS: "linux", Architecture: arch.Go, Variant: arch.variant,
		Created: v1.Time{Time: time.Unix(0, 0).UTC()},
		RootFS:  v1.RootFS{Type: "layers"},
		Config:  v1.Config{Entrypoint: entrypoint, Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}},
	})
	if err != nil {
		return nil, err
	}
	for _, files := range layers {
		var buf bytes.Buffer
		if err := files.writeTar(&buf); err != nil {
			return nil, err
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(buf.Bytes())), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
		if err != nil {
			return nil, err
		}
		img, err = mutate.AppendLayers(img, layer)
		if err != nil {
			return nil, err
		}
	}
	return img, nil
}

func (fs Files) writeTar(to io.Writer) error {
	headers := map[string]*tar.Header{}
	for name, f := range fs {
		headers[name] = &tar.Header{Typeflag: tar.TypeReg, Name: name[1:], Mode: f.Mode, Size: int64(len(f.Data))}
		if f.Link != "" {
			headers[name] = &tar.Header{Typeflag: tar.TypeSymlink, Name: name[1:], Mode: 0o777, Linkname: f.Link}
		}
		for dir := path.Dir(name); dir != "/"; dir = path.Dir(dir) {
			headers[dir] = &tar.Header{Typeflag: tar.TypeDir, Name: dir[1:] + "/", Mode: 0o755}
		}
	}
	w := tar.NewWriter(to)
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		if err := w.WriteHeader(headers[name]); err != nil {
			return err
		}
		if _, err := w.Write(fs[name].Data); err != nil {
			return err
		}
	}
	return w.Close()
}
