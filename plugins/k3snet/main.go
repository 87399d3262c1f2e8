// Command k3snet is the CNI plugin. Under the name loopback, or for that type,
// it does the loopback plugin's job instead.
//
// It speaks the protocol itself. The CNI library's helper cannot bound or clean
// its input, demands CNI_PATH, and leaves cniVersion out of errors.
//
// The process lives for milliseconds, so the runtime is spared what only serves
// a long life.
//
//go:debug updatemaxprocs=0
//go:debug decoratemappings=0
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/pods"
)

// versions are the supported versions of the CNI specification, oldest first.
var versions = []string{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}

// Error codes that the CNI library does not name.
const (
	codeUnavailable = 50
	codeLimited     = 51
	codeDiffers     = 100
)

// A verb is a value of CNI_COMMAND.
type verb struct {
	since string
	needs []string
	// run and loopback return what to print, or nil.
	run, loopback func(*call) (any, error)
}

var verbs = map[string]verb{
	"ADD":    {"0.1.0", []string{"CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"}, add, addLoopback},
	"DEL":    {"0.1.0", []string{"CNI_CONTAINERID", "CNI_IFNAME"}, del, delLoopback},
	"CHECK":  {"0.4.0", []string{"CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"}, check, checkLoopback},
	"GC":     {"1.1.0", nil, collect, succeed},
	"STATUS": {"1.1.0", nil, status, succeed},
}

// A call is one run of the plugin.
type call struct {
	getenv  func(string) string
	stderr  io.Writer
	conf    object
	version string
}

func main() {
	growStack(false)
	os.Exit(run(os.Args, os.Getenv, os.Stdin, os.Stdout, os.Stderr))
}

// growStack makes the stack grow once, while it is shallow. Later the runtime
// would copy it twice, and page in the tables of every function on it.
//
//go:noinline
func growStack(touch bool) {
	// The frame counts even if it is not touched.
	if touch {
		var frame [20 << 10]byte
		runtime.KeepAlive(&frame)
	}
}

func run(args []string, getenv func(string) string, stdin io.Reader, stdout, stderr io.Writer) int {
	c := &call{getenv: getenv, stderr: stderr, version: versions[len(versions)-1]}
	if getenv("CNI_COMMAND") == "" && getenv("CNI_CONTAINERID") == "" {
		_, _ = fmt.Fprintf(stderr, "k3snet is a CNI plugin: a container runtime runs it, with CNI_COMMAND set.\nCNI versions: %s\n",
			strings.Join(versions, ", "))
		return 0
	}
	output, err := c.dispatch(len(args) > 0 && filepath.Base(args[0]) == "loopback", stdin)
	exit := 0
	if err != nil {
		exit, output = 1, map[string]any{"cniVersion": c.version, "code": codeOf(err), "msg": strings.ReplaceAll(err.Error(), "\n", "; ")}
	}
	if output != nil {
		encoder := json.NewEncoder(stdout)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(output); err != nil {
			_, _ = fmt.Fprintln(stderr, "k3snet:", err)
			return 1
		}
	}
	return exit
}

func (c *call) dispatch(loopback bool, stdin io.Reader) (any, error) {
	command := c.getenv("CNI_COMMAND")
	if command == "VERSION" {
		return map[string]any{"cniVersion": c.version, "supportedVersions": versions}, nil
	}
	v, ok := verbs[command]
	if !ok {
		return nil, failf(types.ErrInvalidEnvironmentVariables, "CNI_COMMAND %.20q is not ADD, DEL, CHECK, GC, STATUS or VERSION", command)
	}
	var err error
	c.conf, err = readConf(stdin)
	if err != nil {
		return nil, err
	}
	var version, kind text
	if err := errors.Join(c.conf.get("cniVersion", &version), c.conf.get("type", &kind)); err != nil {
		return nil, err
	}
	version = cmp.Or(version, "0.1.0") // which had no such key
	if !slices.Contains(versions, string(version)) {
		return nil, failf(types.ErrIncompatibleCNIVersion, "cniVersion %.20q is not one of %s", version, strings.Join(versions, ", "))
	}
	c.version = string(version)
	if !c.atLeast(v.since) {
		return nil, failf(types.ErrIncompatibleCNIVersion, "%s needs cniVersion %s or later, not %s", command, v.since, version)
	}
	if err := c.checkEnvironment(v.needs); err != nil {
		return nil, err
	}
	if loopback || kind == "loopback" {
		return v.loopback(c)
	}
	return v.run(c)
}

func (c *call) atLeast(version string) bool {
	return slices.Index(versions, c.version) >= slices.Index(versions, version)
}

func (c *call) checkEnvironment(needs []string) error {
	missing := slices.DeleteFunc(slices.Clone(needs), func(name string) bool { return c.getenv(name) != "" })
	switch a := c.attachment(); {
	case len(missing) > 0:
		return failf(types.ErrInvalidEnvironmentVariables, "%s must be set", strings.Join(missing, ", "))
	case len(needs) == 0:
		return nil
	case !isIdentifier(a.ContainerID):
		return failf(types.ErrInvalidEnvironmentVariables, "CNI_CONTAINERID %.80q %s", a.ContainerID, identifierRule)
	case !isLinkName(a.IfName):
		return failf(types.ErrInvalidEnvironmentVariables,
			"CNI_IFNAME %.40q is not a link name: use at most 15 ASCII characters, with no space, '/', ':' or '%%'", a.IfName)
	}
	return nil
}

func (c *call) attachment() pods.Attachment {
	return pods.Attachment{ContainerID: c.getenv("CNI_CONTAINERID"), IfName: c.getenv("CNI_IFNAME")}
}

const identifierRule = "must start with a letter or digit, and go on with at most 199 of those, '_', '.' and '-'"

// isIdentifier is the specification's rule for container IDs and network names,
// which become parts of paths.
func isIdentifier(s string) bool {
	for i, r := range s {
		if (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (i == 0 || !strings.ContainsRune("_.-", r)) {
			return false
		}
	}
	return s != "" && len(s) <= 200
}

func isLinkName(s string) bool {
	reserved := slices.Contains([]string{".", "..", "all", "default"}, s)
	forbidden := func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune("/:%", r) }
	return len(s) <= 15 && !reserved && !strings.ContainsFunc(s, forbidden)
}

func failf(code uint, format string, args ...any) error {
	return types.NewError(code, fmt.Sprintf(format, args...), "")
}

func codeOf(err error) uint {
	var coded *types.Error
	var path *fs.PathError
	switch {
	case errors.As(err, &coded):
		return coded.Code
	case errors.Is(err, pods.ErrInvalid):
		return types.ErrInvalidNetworkConfig
	case errors.Is(err, pods.ErrNetNS):
		return types.ErrInvalidEnvironmentVariables
	case errors.Is(err, pods.ErrUnavailable):
		return types.ErrTryAgainLater
	case errors.As(err, &path):
		return types.ErrIOFailure
	}
	return types.ErrInternal
}
