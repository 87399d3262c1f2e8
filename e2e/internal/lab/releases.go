package lab

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// noHistory is the exit code of scripts/releases.sh for a commit that git lacks.
const noHistory = 3

// Release is a released version, built from git history.
type Release struct {
	// Name is the start of its commit's hash.
	Name string
	// Dir is the top of its source tree.
	Dir string
}

// Releases returns those in e2e/testdata/releases.txt, and builds any that is
// not built yet. Without the git history the test is left out.
func Releases(t T) (releases []*Release) {
	t.Helper()
	out, err := exec.Command(filepath.Join(Root(), "scripts", "releases.sh")).CombinedOutput()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && failed.ExitCode() == noHistory {
		LeaveOut(t, "needs the git history of the releases")
	}
	if err != nil {
		t.Fatalf("building the releases: %v\n%s\nThe lab has no network. If modules are missing, run scripts/releases.sh first.", err, out)
	}
	list, err := os.ReadFile(filepath.Join(Root(), "e2e", "testdata", "releases.txt"))
	must(t, err)
	for line := range strings.Lines(string(list)) {
		if commit := strings.TrimSpace(line); commit != "" && commit[0] != '#' {
			releases = append(releases, &Release{Name: commit[:7], Dir: filepath.Join(Root(), "bin", "releases", commit)})
		}
	}
	return releases
}

// stagedReleases holds, by a program's path, the function that stages it once.
var stagedReleases sync.Map

// Binary returns the path of the release's "k3snet" or "k3snet-daemon", valid
// on every node. A nil release stands for the code under test.
func (r *Release) Binary(t T, name string) string {
	t.Helper()
	if r == nil {
		return Binary(t, name)
	}
	needSandbox(t)
	built := filepath.Join(r.Dir, "bin", name)
	once, _ := stagedReleases.LoadOrStore(built, sync.OnceValues(func() (string, error) { return stage(built, r.Name) }))
	path, err := once.(func() (string, error))()
	must(t, err)
	return path
}

// ReadFile returns a file of the release's source.
func (r *Release) ReadFile(t T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(r.Dir, path))
	must(t, err)
	return string(data)
}
