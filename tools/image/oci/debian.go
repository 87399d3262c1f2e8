package oci

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
)

const (
	suite   = "bookworm"
	keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
)

// packages hold iptables, the libraries that it loads, and the licence texts
// that their copyright files refer to.
var packages = []string{
	"base-files", "iptables", "libc6", "libip4tc2", "libip6tc2", "libmnl0", "libnetfilter-conntrack3",
	"libnfnetlink0", "libnftnl11", "libxtables12", "netbase",
}

// FetchDebian downloads arch's packages into dir, replacing what it held. apt
// checks the signatures; it works on lists of its own, so the machine's
// sources and dpkg architectures play no part and do not change.
func FetchDebian(ctx context.Context, arch Arch, mirror, dir string) error {
	if _, err := exec.LookPath("apt-get"); err != nil {
		return errors.New("the image takes iptables from Debian's packages: build it on Debian or Ubuntu, or in a container of either")
	}
	if _, err := os.Stat(keyring); err != nil {
		return fmt.Errorf("install the package debian-archive-keyring: %w", err)
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), ".apt-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	for _, sub := range []string{"lists/partial", "cache", "empty", "debs"} {
		if err := os.MkdirAll(filepath.Join(work, sub), 0o755); err != nil {
			return err
		}
	}
	sources := fmt.Sprintf("deb [signed-by=%[1]s] %[2]s/debian %[3]s main\ndeb [signed-by=%[1]s] %[2]s/debian-security %[3]s-security main\n",
		keyring, strings.TrimSuffix(mirror, "/"), suite)
	if err := os.WriteFile(filepath.Join(work, "sources.list"), []byte(sources), 0o644); err != nil {
		return err
	}
	// The machine's own settings are read first, for its proxy; its hooks and
	// extra indexes are then dropped.
	conf := fmt.Sprintf(`#clear APT::Update;
#clear APT::Architectures;
APT::Update::Error-Mode "any";
APT::Architecture "%[2]s";
APT::Architectures { "%[2]s"; };
Acquire::Languages "none";
Acquire::Retries "3";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Dir::State::Lists "%[1]s/lists";
Dir::State::status "/dev/null";
Dir::Cache "%[1]s/cache";
Dir::Etc::SourceList "%[1]s/sources.list";
Dir::Etc::SourceParts "%[1]s/empty";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "%[1]s/empty";
`, work, arch.debian)
	if err := os.WriteFile(filepath.Join(work, "apt.conf"), []byte(conf), 0o644); err != nil {
		return err
	}
	for _, args := range [][]string{{"update"}, append([]string{"download"}, packages...)} {
		cmd := exec.CommandContext(ctx, "apt-get", append([]string{"-qq", "-c", filepath.Join(work, "apt.conf")}, args...)...)
		cmd.Dir = filepath.Join(work, "debs")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("apt-get %s for %s: %w\n%s", args[0], arch.debian, err, out)
		}
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return os.Rename(filepath.Join(work, "debs"), dir)
}

// IPTables returns both flavours of iptables from the packages in dir, with
// their extensions, the libraries that those need, and the licences.
func IPTables(dir string) (Files, error) {
	all, out := Files{}, Files{}
	for _, name := range packages {
		debs, _ := filepath.Glob(filepath.Join(dir, name+"_*.deb"))
		if len(debs) != 1 {
			return nil, fmt.Errorf("%s holds %d versions of the package %s, want 1: fetch the packages again", dir, len(debs), name)
		}
		if err := unpack(debs[0], all); err != nil {
			return nil, fmt.Errorf("unpack %s: %w", debs[0], err)
		}
		// Vulnerability scanners read these.
		control, err := exec.Command("dpkg-deb", "--field", debs[0]).Output()
		if err != nil {
			return nil, fmt.Errorf("read the control file of %s: %w", debs[0], err)
		}
		out["/var/lib/dpkg/status.d/"+name] = File{Data: control, Mode: 0o644}
		if err := all.copyTo(out, "/usr/share/doc/"+name+"/copyright"); err != nil {
			return nil, err
		}
	}
	for _, pattern := range []string{
		"/usr/sbin/ip*tables-legacy", "/usr/sbin/ip*tables-legacy-*", "/usr/sbin/ip*tables-nft", "/usr/sbin/ip*tables-nft-*",
		"/usr/lib/*/xtables/libxt_*", "/usr/lib/*/xtables/libip*",
		"/usr/share/common-licenses/*GPL*", "/usr/share/common-licenses/Artistic", "/etc/protocols", "/etc/os-release",
	} {
		found := all.glob(pattern)
		if len(found) == 0 {
			return nil, fmt.Errorf("no package in %s holds %s", dir, pattern)
		}
		for _, name := range found {
			if err := all.copyTo(out, name); err != nil {
				return nil, err
			}
		}
	}
	return out, nil
}

func unpack(deb string, into Files) error {
	data, err := exec.Command("dpkg-deb", "--fsys-tarfile", deb).Output()
	if err != nil {
		return err
	}
	for r := tar.NewReader(bytes.NewReader(data)); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := path.Join("/", h.Name)
		switch h.Typeflag {
		case tar.TypeSymlink:
			into[name] = File{Link: h.Linkname}
		case tar.TypeLink:
			into[name] = File{Link: path.Join("/", h.Linkname)}
		case tar.TypeReg:
			body, err := io.ReadAll(r)
			if err != nil {
				return err
			}
			into[name] = File{Data: body, Mode: h.Mode & 0o755}
		}
	}
}

func (fs Files) glob(pattern string) []string {
	var names []string
	for name := range fs {
		if ok, _ := path.Match(pattern, name); ok {
			names = append(names, name)
		}
	}
	return names
}

// copyTo copies a file and all that it needs: the target of a link, and the
// loader and libraries of a program. So a library that a new version of a
// package needs fails the build, not a node.
func (fs Files) copyTo(out Files, name string) error {
	if _, done := out[name]; done {
		return nil
	}
	f, ok := fs[name]
	if !ok {
		return fmt.Errorf("no package holds %s", name)
	}
	out[name] = f
	switch {
	case path.IsAbs(f.Link):
		return fs.copyTo(out, f.Link)
	case f.Link != "":
		return fs.copyTo(out, path.Join(path.Dir(name), f.Link))
	case !bytes.HasPrefix(f.Data, []byte(elf.ELFMAG)):
		return nil
	}
	needs, err := fs.needs(f.Data)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for _, need := range needs {
		if err := fs.copyTo(out, need); err != nil {
			return err
		}
	}
	return nil
}

func (fs Files) needs(program []byte) ([]string, error) {
	f, err := elf.NewFile(bytes.NewReader(program))
	if err != nil {
		return nil, err
	}
	var needs []string
	if section := f.Section(".interp"); section != nil {
		loader, err := section.Data()
		if err != nil {
			return nil, err
		}
		needs = append(needs, strings.TrimRight(string(loader), "\x00"))
	}
	libs, err := f.ImportedLibraries()
	if err != nil {
		return nil, err
	}
	for _, lib := range libs {
		found := append(fs.glob("/lib/*/"+lib), fs.glob("/usr/lib/*/"+lib)...)
		if len(found) == 0 {
			return nil, fmt.Errorf("it needs %s, which no package holds", lib)
		}
		needs = append(needs, found...)
	}
	return needs, nil
}
