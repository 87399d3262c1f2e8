package lab

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"k3snet.io/k3snet/tools/image/oci"
)

// PauseImage holds busybox, with sh and cp, and by default sleeps.
const PauseImage = "localhost/pause:lab"

// IPTablesLayer returns the lower layer of k3snet's image.
func IPTablesLayer(t T) oci.Files {
	t.Helper()
	files, err := oci.IPTables(DebDir(t))
	must(t, err)
	return files
}

// DebDir returns the folder with Debian's packages for this machine's image.
func DebDir(t T) string {
	t.Helper()
	Need(t, "dpkg-deb")
	dir := filepath.Join(Root(), ".tools", "debs", runtime.GOARCH)
	if _, err := os.Stat(dir); err != nil {
		LeaveOut(t, "needs the image's packages: make debs")
	}
	return dir
}

// BusyboxLayer returns a static busybox as /bin/busybox, sh, cp and sleep.
func BusyboxLayer(t T) oci.Files {
	t.Helper()
	return oci.Files{
		"/bin/busybox": Executable(t, Need(t, "busybox")),
		"/bin/sh":      {Link: "busybox"}, "/bin/cp": {Link: "busybox"}, "/bin/sleep": {Link: "busybox"},
	}
}

// Executable reads a program of the machine's, for a layer.
func Executable(t T, path string) oci.File {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return oci.File{Data: data, Mode: 0o755}
}

// Import builds an image and gives it to every node.
func (c *Cluster) Import(name string, entrypoint []string, layers ...oci.Files) {
	c.T.Helper()
	img, err := oci.New(hostArch(c.T), entrypoint, layers...)
	c.Must(err)
	c.ImportArchive(writeArchive(c.T, c.Dir, name, img))
}

// ImportArchive gives the images in an archive to every node.
func (c *Cluster) ImportArchive(archive string) {
	c.T.Helper()
	errs := make([]error, len(c.Nodes))
	var wg sync.WaitGroup
	for i, n := range c.Nodes {
		wg.Go(func() {
			// containerd may be starting still.
			errs[i] = poll(2*Patience, func() error {
				_, err := n.Try("ctr", "--namespace=k8s.io", "images", "import", archive)
				return err
			})
		})
	}
	wg.Wait()
	c.Must(errors.Join(errs...))
}

// ImageName returns the image that the shipped manifest runs.
func ImageName(t T) string {
	t.Helper()
	manifest, err := os.ReadFile(filepath.Join(Root(), "conf", "k3snet.yaml"))
	must(t, err)
	match := regexp.MustCompile(`image: "(.*)"`).FindSubmatch(manifest)
	if match == nil {
		t.Fatalf("the manifest names no image")
	}
	return string(match[1])
}

var builtImages struct {
	sync.Mutex
	archives []string
}

// standardImages returns the archives of the pause image and of k3snet's.
func standardImages(t T) []string {
	t.Helper()
	builtImages.Lock()
	defer builtImages.Unlock()
	if builtImages.archives == nil {
		pause, err := oci.New(hostArch(t), []string{"/bin/sleep", "2147483647"}, BusyboxLayer(t))
		must(t, err)
		Binary(t, "k3snet")
		ours, err := oci.K3snet(hostArch(t), Root(), filepath.Dir(Binary(t, "k3snet-daemon")), DebDir(t))
		must(t, err)
		builtImages.archives = []string{writeArchive(t, scratch, PauseImage, pause), writeArchive(t, scratch, ImageName(t), ours)}
	}
	return builtImages.archives
}

func hostArch(t T) oci.Arch {
	t.Helper()
	arch, err := oci.ParseArch(runtime.GOARCH)
	must(t, err)
	return arch
}

func writeArchive(t T, dir, name string, img v1.Image) string {
	t.Helper()
	index, err := oci.Index(img)
	must(t, err)
	file := filepath.Join(dir, regexp.MustCompile(`\W`).ReplaceAllString(name, "-")+".tar")
	must(t, oci.WriteArchive(file, name, index))
	return file
}
