package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"k3snet.io/k3snet/internal/document"
)

// A setting is one use of a flag or a variable.
type setting struct {
	flag flagDef
	from origin
	text string
}

// ownFlags steer the reading itself.
var ownFlags = []flagDef{
	{"config", "FILE", "the versioned file; beside it, only flags marked * are allowed", func(l *loader, from origin, text string) {
		l.chooseFile(&l.configFile, from, text)
	}},
	{"write-config-to", "FILE", "write the versioned file for these settings (- for stdout) " +
		"and exit", func(l *loader, from origin, text string) {
		l.WriteTo, l.converting = text, true
		if text == "" {
			l.failf(from, "needs a file, or - for standard output")
		}
	}},
	toggle("version", "print the version and exit", func(l *loader, _ origin, on bool) { l.Version = on }),
	toggle("help", "print this help and exit", func(l *loader, _ origin, on bool) { l.Help = on }),
}

// steers reports a flag that must be known before any option is set.
func (s setting) steers() bool {
	steering := []string{"config", "write-config-to", "version", "help", "net-config-path", "flannel-conf", "kube-subnet-mgr"}
	return slices.Contains(steering, s.flag.name)
}

func (l *loader) flags() []flagDef {
	flags := slices.Concat(ownFlags, flanneldFlags, k3sFlags)
	for _, o := range l.options {
		flags = append(flags, alias(o.flag, o.arg, o.key))
	}
	return flags
}

// commandFlags lets a command's own flags be parsed with ours.
func commandFlags(sets []*pflag.FlagSet) (flags []flagDef) {
	for _, set := range sets {
		set.VisitAll(func(f *pflag.Flag) {
			def := flagDef{name: f.Name, arg: "VALUE", apply: func(l *loader, from origin, text string) {
				if err := f.Value.Set(text); err != nil {
					l.failf(from, "%v", err)
				}
				f.Changed = true
			}}
			if f.Value.Type() == "bool" {
				def.arg = ""
			}
			flags = append(flags, def)
			if f.Shorthand != "" {
				def.name = f.Shorthand
				flags = append(flags, def)
			}
		})
	}
	return flags
}

func lookup(flags []flagDef, name string) (flagDef, bool) {
	if name == "h" {
		name = "help"
	}
	if i := slices.IndexFunc(flags, func(f flagDef) bool { return f.name == name }); i >= 0 {
		return flags[i], true
	}
	return flagDef{}, false
}

func isFlag(arg string) bool {
	return len(arg) > 1 && arg[0] == '-' && (arg[1] < '0' || arg[1] > '9')
}

// parseArgs reads flags with one dash or two, as flanneld does. No library
// does that and also reports every fault; and Go's own stops in silence at the
// "false" of "--ip-masq false".
func (l *loader) parseArgs(args []string, flags []flagDef) (settings []setting) {
	for i := 0; i < len(args); i++ {
		arg := strings.TrimSpace(args[i])
		if arg == "" || arg == "--" {
			continue
		}
		if !isFlag(arg) {
			l.errs = append(l.errs, fmt.Errorf("unexpected argument %q; flags start with -- (see --help)", document.Shorten(arg)))
			continue
		}
		name, text, given := strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
		f, ok := lookup(flags, name)
		short, isShort := lookup(flags, arg[1:2])
		shortWithValue := isShort && short.arg != "" && !given
		if !ok && shortWithValue && attached(flags, arg) {
			f, ok, text, given = short, true, arg[2:], true
		}
		wordFollows := !given && i+1 < len(args) && !isFlag(strings.TrimSpace(args[i+1]))
		from := origin{dashed(f.name), rankFlag}
		switch {
		case !ok:
			l.errs = append(l.errs, unknownFlag(name, flags))
			if wordFollows {
				i++
			}
			continue
		case given:
		case f.arg == "":
			text = "true"
			if wordFollows {
				if _, err := parseBool(args[i+1]); err == nil {
					i++
					l.failf(from, "a switch takes its value after '=': write %s=%s", from.name, args[i])
					continue
				}
			}
		case wordFollows:
			i++
			text = args[i]
		default:
			l.failf(from, "needs a value (%s)", f.arg)
			continue
		}
		settings = append(settings, setting{f, from, strings.TrimSpace(text)})
	}
	return settings
}

// attached tells -v5 and -ojson from a mistyped long flag with one dash.
func attached(flags []flagDef, arg string) bool {
	_, similar := document.Nearest(arg[1:], slices.DeleteFunc(names(flags), func(s string) bool { return len(s) == 1 }))
	return !similar && !strings.Contains(arg[1:], "-")
}

func names(flags []flagDef) (names []string) {
	for _, f := range flags {
		names = append(names, f.name)
	}
	return names
}

func unknownFlag(name string, flags []flagDef) error {
	if first, _, spaced := strings.Cut(name, " "); spaced {
		if _, ok := lookup(flags, first); ok {
			return fmt.Errorf("%s and what follows it came as one argument; write %[1]s=VALUE, and one flag to an argument", dashed(first))
		}
	}
	hint := " (see --help)"
	if nearest, similar := document.Nearest(name, names(flags)); similar {
		hint = "; did you mean " + dashed(nearest) + "?"
	}
	return fmt.Errorf("unknown flag %q%s", dashed(document.Shorten(name)), hint)
}

const envPrefix = "FLANNELD_"

func envName(flag string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// parseEnviron skips empty variables, as flanneld does.
func (l *loader) parseEnviron(environ []string, flags []flagDef) (settings []setting) {
	known := map[string]flagDef{}
	var valid []string
	for _, f := range flags {
		// Only an argument makes the daemon do something other than run.
		if f.name != "help" && f.name != "version" && f.name != "write-config-to" {
			known[envName(f.name)] = f
			valid = append(valid, envName(f.name)[len(envPrefix):])
		}
	}
	for _, f := range variables {
		known[f.name] = f
	}
	for _, entry := range environ {
		name, text, _ := strings.Cut(entry, "=")
		text = strings.TrimSpace(text)
		if text == "" {
			continue
		}
		if f, ok := known[name]; ok {
			settings = append(settings, setting{f, origin{name, rankEnv}, text})
		} else if rest, ok := strings.CutPrefix(name, envPrefix); ok {
			// Not an error: the kubelet adds variables for a Service named flanneld.
			hint := ""
			if nearest, similar := document.Nearest(rest, valid); similar {
				hint = "; did you mean " + envPrefix + nearest + "?"
			}
			l.warnf("the variable %q has no effect%s", document.Shorten(name), hint)
		}
	}
	return settings
}
