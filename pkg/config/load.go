package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/textfile"
)

// maxFileSize is also the most that a ConfigMap holds.
const maxFileSize = 1 << 20

// Loaded is what a command line asks for.
type Loaded struct {
	Config Config
	// Warnings name settings that are deprecated or have no effect.
	Warnings []string
	// If Help or Version is set, nothing else was read.
	Help, Version bool
	// WriteTo is the argument of --write-config-to; see Write.
	WriteTo string
}

// Load reads the file that args or environ name, applies the environment,
// applies the flags, and validates the result. args excludes the program's and
// the command's name. The flags in extra, a command's own, are parsed too.
//
// Load reads files and nothing else. Any error is the user's to correct, and
// holds all faults, one a line.
func Load(args, environ []string, extra ...*pflag.FlagSet) (Loaded, error) {
	return newLoader().load(args, environ, extra)
}

// FromFlannel is Load for the arguments, environment and net-conf.json of a
// flanneld that runs elsewhere. It reads no file, and leaves out the variables
// that name the node.
func FromFlannel(args, environ []string, netConf []byte) (Loaded, error) {
	l := newLoader()
	l.converting = true
	l.read = func(path string) ([]byte, error) {
		text, err := textfile.Clean(netConf, maxFileSize)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		return text, nil
	}
	l.netConf = &chosen{text: "net-conf.json"}
	return l.load(args, environ, nil)
}

// Parse reads the text of a versioned file, as Marshal writes it.
func Parse(text []byte) (Config, error) {
	l := newLoader()
	l.converting = true
	l.read = func(string) ([]byte, error) { return textfile.Clean(text, maxFileSize) }
	loaded, err := l.load([]string{"--config=config.yaml"}, nil, nil)
	return loaded.Config, err
}

// Write carries out --write-config-to.
func (l Loaded) Write(stdout io.Writer) error {
	data, err := l.Config.Marshal()
	if err != nil {
		return err
	}
	if l.WriteTo == "-" {
		_, err = stdout.Write(data)
		return err
	}
	return os.WriteFile(l.WriteTo, data, 0o644)
}

// An origin is where a value came from. Of two values, the higher rank holds.
type origin struct {
	name string
	rank int
}

const (
	rankFile = 2
	rankEnv  = 4
	rankFlag = 6
)

// implied marks a side effect of a broader setting, which yields to a narrower
// one of the same rank.
func (o origin) implied() origin { return origin{o.name, o.rank - 1} }

type chosen struct {
	from origin
	text string
}

type loader struct {
	Loaded
	options []option // bound to Config
	read    func(path string) ([]byte, error)
	// converting is set when the result is for a whole cluster, not this node.
	converting bool

	configFile, netConf, subnetManager *chosen
	// noBackend is the net-conf.json that names none.
	noBackend *origin

	origins map[string]origin
	// failed holds the keys with a bad value, so that one fault is told once.
	failed map[string]bool
	errs   []error
}

func newLoader() *loader {
	l := &loader{origins: map[string]origin{}, failed: map[string]bool{}}
	l.read = func(path string) ([]byte, error) { return textfile.Read(path, maxFileSize) }
	l.options = l.Config.options()
	return l
}

// flagDefaults differ from the versioned file's in keeping portmap's behaviour.
func flagDefaults() Config {
	c := Default()
	c.HostPorts = HostPorts{
		CIDRs:    []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")},
		Loopback: true,
	}
	return c
}

func (l *loader) load(args, environ []string, extra []*pflag.FlagSet) (Loaded, error) {
	flags := l.flags()
	settings := slices.Concat(l.parseEnviron(environ, flags), l.parseArgs(args, slices.Concat(flags, commandFlags(extra))))
	for _, s := range settings {
		if s.steers() {
			s.flag.apply(l, s.from, s.text)
		}
	}
	if l.Help || l.Version {
		return Loaded{Help: l.Help, Version: l.Version}, nil
	}

	l.readFile()
	for _, s := range settings {
		if !s.steers() {
			s.flag.apply(l, s.from, s.text)
		}
	}
	l.finish()
	if len(l.errs) > 0 {
		return Loaded{}, errors.Join(l.errs...)
	}
	return l.Loaded, nil
}

func (l *loader) versioned() bool { return l.configFile != nil }

func (l *loader) chooseFile(file **chosen, from origin, path string) {
	switch before := *file; {
	case path == "":
		l.failf(from, "needs a path")
	case before != nil && before.from.rank == from.rank && before.text != path:
		l.failf(from, "%q contradicts %s %q; only one file is read", path, before.from.name, before.text)
	default:
		*file = &chosen{from, path}
	}
}

func (l *loader) readFile() {
	file, parse := l.netConf, l.readNetConf
	l.Config = flagDefaults()
	manager := l.subnetManager
	switch {
	case l.versioned():
		l.Config = Default()
		file, parse = l.configFile, l.readVersioned
		if l.netConf != nil {
			l.failf(l.netConf.from, "cannot be used with --config; --write-config-to turns a net-conf.json into the versioned file")
		}
		if manager != nil {
			l.warnf("%s has no effect with --config", manager.from.name)
		}
	case file == nil && manager != nil && manager.text == "true":
		if _, err := os.Stat(flannelNetConf); errors.Is(err, fs.ErrNotExist) {
			l.warnf("%s: there is no %s, so the flags and the defaults apply", manager.from.name, flannelNetConf)
			return
		}
		file = &chosen{manager.from, flannelNetConf}
	case file == nil:
		return
	}
	text, err := l.read(file.text)
	if err != nil {
		if file.from.name != "" {
			err = fmt.Errorf("%s: %w", file.from.name, err)
		}
		l.fileFailed(err)
		return
	}
	parse(file.text, text)
}

// wholeFile is the key in failed for a file that is not fully understood.
const wholeFile = ""

func (l *loader) fileFailed(err error) {
	if err != nil {
		l.failed[wholeFile] = true
		l.errs = append(l.errs, err)
	}
}

func (l *loader) failf(from origin, format string, args ...any) {
	l.errs = append(l.errs, errors.New(from.name+": "+fmt.Sprintf(format, args...)))
}

func (l *loader) warnf(format string, args ...any) {
	const most = 100
	if text := fmt.Sprintf(format, args...); len(l.Warnings) < most && !slices.Contains(l.Warnings, text) {
		l.Warnings = append(l.Warnings, text)
	}
}

// set gives an option a value, if nothing of higher rank has.
func (l *loader) set(key string, from origin, text string) {
	o := find(l.options, key)
	if l.versioned() && from.rank > rankFile && o.scope == clusterWide {
		l.failed[key] = true
		l.failf(from, "is for the whole cluster, so it cannot be used with --config; set %s in %s", key, l.configFile.text)
		return
	}
	if key == "clusterCIDRs" && !l.versioned() {
		text = l.clearHostBits(from, text)
	}
	if err := l.assign(o, from, strings.TrimSpace(text)); err != nil {
		l.failf(from, "%v", err)
	}
}

func (l *loader) assign(o option, from origin, text string) error {
	before := l.origins[o.key]
	if from.rank < before.rank {
		return nil
	}
	if from.rank > before.rank {
		o.clear()
	}
	var old []string
	if o.kind != kindList {
		old = o.get()
	}
	if err := o.set(text); err != nil {
		l.failed[o.key] = true
		return err
	}
	l.origins[o.key] = from
	if from.rank != before.rank || o.kind == kindList {
		return nil
	}
	if now := o.get(); old[0] != now[0] {
		if before.name != from.name {
			l.failed[o.key] = true
			return fmt.Errorf("sets %s to %q, but %s sets it to %q", o.key, now[0], before.name, old[0])
		}
		l.warnf("%s is given more than once; the last value, %q, replaces %q", from.name, now[0], old[0])
	}
	return nil
}

// clearHostBits reads a pod range as flannel and k3s do.
func (l *loader) clearHostBits(from origin, text string) string {
	var words []string
	_ = document.Each(text, func(word string) error {
		if p, err := netip.ParsePrefix(word); err == nil && p != p.Masked() {
			l.warnf("%s: %s has host bits set, and is read as %s", from.name, p, p.Masked())
			word = p.Masked().String()
		}
		words = append(words, word)
		return nil
	})
	return strings.Join(words, ",")
}
