package e2e

import (
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// settingsJudge asks a release and today's daemon what some settings mean.
type settingsJudge struct {
	*lab.Node
	t       *testing.T
	release *lab.Release
}

func eachReleasesSettings(t *testing.T, f func(settingsJudge)) {
	eachRelease(t, func(t *testing.T, release *lab.Release) {
		l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true, NoPlugin: true})
		j := settingsJudge{l.Nodes[0], t, release}
		j.WriteFile("/etc/kube-flannel/net-conf.json", `{"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}`)
		f(j)
	})
}

// meaning returns the versioned file that a version writes for the settings.
func (j settingsJudge) meaning(version *lab.Release, env, args []string) (file map[string]any, err error) {
	line := slices.Concat([]string{version.Binary(j.t, "k3snet-daemon")}, args, []string{"--write-config-to=-"})
	got, err := j.Exec(lab.Cmd{Args: line, Env: env})
	if err != nil {
		return nil, err
	}
	return file, yaml.Unmarshal([]byte(got.Stdout), &file)
}

// compare fails the test if the settings have changed their meaning. If the
// release refuses them there is nothing to keep, and it returns the refusal.
func (j settingsJudge) compare(env, args []string) error {
	j.t.Helper()
	was, err := j.meaning(j.release, env, args)
	if err != nil {
		return err
	}
	now, err := j.meaning(today, env, args)
	if err != nil {
		j.t.Errorf("this is no longer accepted, with the variables %q: %v", env, err)
		return nil
	}
	wantKeysKept(j.t, strings.Join(slices.Concat(env, args), " ")+": ", was, now)
	return nil
}

// wantSame is compare for a line of variables and flags that the release must accept.
func (j settingsJudge) wantSame(line string) {
	j.t.Helper()
	words := strings.Fields(line)
	firstFlag := slices.IndexFunc(append(words, "-"), func(word string) bool { return word[0] == '-' })
	if err := j.compare(words[:firstFlag], words[firstFlag:]); err != nil {
		j.t.Errorf("the release refuses %q: %v", line, err)
	}
}

func wantKeysKept(t *testing.T, prefix string, was, now map[string]any) {
	t.Helper()
	for key, value := range was {
		if section, ok := value.(map[string]any); ok {
			nowSection, _ := now[key].(map[string]any)
			wantKeysKept(t, prefix+key+".", section, nowSection)
		} else if nowValue, found := now[key]; !found || !reflect.DeepEqual(value, nowValue) {
			t.Errorf("%s%s was %v and is %v", prefix, key, value, nowValue)
		}
	}
}

// sampleValues has values to try, by the placeholder in docs/configuration.md.
// A switch has none.
var sampleValues = map[string][]string{
	"":        {"true", "false"},
	"CIDR":    {"10.50.0.0/16", "10.50.0.0/16,fd00:50::/64"},
	"DIR":     {"/data/cni"},
	"FILE":    {"/etc/kube-flannel/net-conf.json"},
	"IP":      {"192.0.2.7", "2001:db8::7"},
	"LEVEL":   {"3"},
	"MINUTES": {"30"},
	"N":       {"1400"},
	"NAME":    {"eth1", "wireguard-native"},
	"NAME|IP": {"eth1", "192.0.2.7"},
	"OPTIONS": {"ipv6-masq,external-ip"},
	"PORT":    {"4789"},
	"REGEXP":  {"^eth[0-9]$"},
	"SECONDS": {"30"},
	"TEXT":    {"example.com"},
	"TIME":    {"40s"},
	"URL":     {"https://192.0.2.7:6443"},
	"WHERE":   {"all", "192.0.2.0/24"},
}

var (
	documentedFlag = regexp.MustCompile("(?m)^\\| (?:`[\\w.]+` \\| )?`(--?[\\w-]+) ?([^`.]*)\\.*`.*")
	flagInHelp     = regexp.MustCompile(`\s(--[a-z][\w-]+)`)
)

// TestFlagsOfReleaseMeanTheSame tries each flag in the release's manual, and its variable.
func TestFlagsOfReleaseMeanTheSame(t *testing.T) {
	eachReleasesSettings(t, func(j settingsJudge) {
		tried := []string{"--config", "--write-config-to", "--help", "--version"}
		for _, m := range documentedFlag.FindAllStringSubmatch(j.release.ReadFile(j.t, "docs/configuration.md"), -1) {
			row, flag, placeholder := m[0], m[1], strings.ReplaceAll(m[2], `\|`, "|")
			if strings.Contains(row, "| refused:") {
				continue
			}
			values, known := sampleValues[placeholder]
			if !known {
				values = strings.Split(placeholder, "|")
			}
			accepted := false
			for _, value := range values {
				accepted = j.compareFlag(flag, value) || accepted
			}
			if !accepted {
				j.t.Errorf("the release takes none of %q for %s; add a sample", values, flag)
			}
			tried = append(tried, flag)
		}
		for _, m := range flagInHelp.FindAllStringSubmatch(j.help(j.release), -1) {
			if !slices.Contains(tried, m[1]) {
				j.t.Errorf("%s is in the release's help, and was not tried", m[1])
			}
		}
		j.Run(today.Binary(j.t, "k3snet-daemon"), "--version")
	})
}

// compareFlag reports whether the release takes the value.
func (j settingsJudge) compareFlag(flag, value string) bool {
	j.t.Helper()
	variable := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(strings.TrimLeft(flag, "-"), "-", "_"))
	for _, beside := range [][]string{nil, {"--backend=wireguard", "--cluster-cidr=10.42.0.0/16"}} {
		if j.compare(nil, append(beside, flag+"="+value)) == nil {
			_ = j.compare([]string{variable + "=" + value}, beside)
			return true
		}
	}
	return false
}

func TestCommandLinesOfReleaseMeanTheSame(t *testing.T) {
	eachReleasesSettings(t, func(j settingsJudge) {
		for _, line := range []string{
			"",
			"--ip-masq --kube-subnet-mgr",
			"-ip-masq -iface eth1 -iface eth0 -v 2",
			"--ip-masq --flannel-opt=ipv6-masq=false",
			"--flannel-backend=none",
			"--flannel-backend=wireguard-native=Mode=ipv4,PersistentKeepaliveInterval=10 --cluster-cidr=10.42.0.7/16,fd00:42::/56",
			"--cluster-cidr=fd00:42::/56 --flannel-ipv6-masq --flannel-external-ip",
			"--healthz-ip=0.0.0.0 --healthz-port=8081",
			"--mtu=1300 --mtu=1400 --non-masquerade-cidr=10.0.0.0/8 --non-masquerade-cidr=172.16.0.0/12",
			"FLANNELD_IFACE=eth0 FLANNELD_IP_MASQ=false FLANNELD_MTU= --iface=eth1",
			"NODE_NAME=a POD_NAME=b POD_NAMESPACE=c --hostname-override=D",
			"WIREGUARD_KEY_FILE=/etc/wg.key EVENT_QUEUE_DEPTH=5000 CONT_WHEN_CACHE_NOT_READY=false",
		} {
			j.wantSame(line)
		}
	})
}

func TestFilesOfReleaseMeanTheSame(t *testing.T) {
	eachReleasesSettings(t, func(j settingsJudge) {
		for _, text := range []string{
			j.release.ReadFile(j.t, "conf/examples/net-conf.json"),
			`{"network": "10.244.0.0/16", "SubnetLen": 25, "EnableNFTables": true,
			  "backend": {"type": "vxlan", "vni": 7, "GBP": true, "MTU": 1400}}`,
			`{"EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fd00:42::/56", "Backend": {"Type": "host-gw"}}`,
			`{"Network": "0.0.0.0/0", "Backend": {"Type": "alloc"}}`,
			`{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:42::/56",
			  "Backend": {"Type": "wireguard", "ListenPort": 5000, "ListenPortV6": 5001, "Mode": "auto",
			  "PersistentKeepaliveInterval": 15}}`,
		} {
			j.WriteFile("/etc/net-conf.json", text)
			j.wantSame("--net-config-path=/etc/net-conf.json")
			j.wantSame("--flannel-conf=/etc/net-conf.json")
		}

		examples, _ := filepath.Glob(filepath.Join(j.release.Dir, "conf/examples/config-*.yaml"))
		if len(examples) == 0 {
			j.t.Error("the release has no examples")
		}
		files := []string{
			"apiVersion: k3snet.io/v1alpha1\nkind: DaemonConfiguration\n",
			j.Run(j.release.Binary(j.t, "k3snet-daemon"), "--kube-subnet-mgr", "--ip-masq", "--write-config-to=-"),
		}
		for _, path := range examples {
			files = append(files, j.release.ReadFile(j.t, "conf/examples/"+filepath.Base(path)))
		}
		for _, text := range files {
			j.WriteFile("/etc/config.yaml", text)
			j.wantSame("--config=/etc/config.yaml")
			j.wantSame("FLANNELD_HEALTH_PORT=9000 --config=/etc/config.yaml --iface=eth1")
		}

		j.WriteFile("/etc/nodes.yaml", j.release.ReadFile(j.t, "conf/examples/nodes.yaml"))
		for _, format := range []string{"table", "terraform"} {
			routes := func(version *lab.Release) string {
				return j.Run(version.Binary(j.t, "k3snet-daemon"), "routes", "--nodes-file=/etc/nodes.yaml", "-o", format)
			}
			if was, now := routes(j.release), routes(today); was != now {
				j.t.Errorf("the routes of the example were:\n%s\nand are:\n%s", was, now)
			}
		}

		for _, args := range j.deploy(j.release.ReadFile(j.t, "conf/k3snet.yaml")) {
			j.Lab.Must(j.compare(nil, args))
		}
	})
}

// deploy writes a manifest's configuration to the node, and returns its containers' arguments.
func (j settingsJudge) deploy(manifest string) (lines [][]string) {
	j.t.Helper()
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		var o struct {
			Data map[string]string
			Spec struct{ Template corev1.PodTemplateSpec }
		}
		j.Lab.Must(yaml.Unmarshal([]byte(document), &o))
		for name, text := range o.Data {
			j.WriteFile("/etc/k3snet/"+name, text)
		}
		pod := o.Spec.Template.Spec
		for _, c := range slices.Concat(pod.Containers, pod.InitContainers) {
			lines = append(lines, c.Args)
		}
	}
	if len(lines) == 0 {
		j.t.Fatalf("the manifest has no container:\n%s", manifest)
	}
	return lines
}

// TestChartValuesOfReleaseMeanTheSame does as "helm upgrade --reuse-values":
// today's chart gets all of the release's values.
func TestChartValuesOfReleaseMeanTheSame(t *testing.T) {
	eachReleasesSettings(t, func(j settingsJudge) {
		render := func(tree, values string) string {
			out, err := exec.Command(lab.Need(j.t, "helm"), "template", filepath.Join(tree, "conf/chart"),
				"--values", filepath.Join(j.release.Dir, "conf/chart/values.yaml"), "--set", values).CombinedOutput()
			if err != nil {
				j.t.Fatalf("the chart in %s, with %s: %v\n%s", tree, values, err, out)
			}
			return string(out)
		}
		for _, values := range []string{
			"maxUnavailable=2",
			"config.backend=wireguard,config.clusterCIDRs={10.42.0.0/16},wireguard.pskSecret=psk,wireguard.userspaceFallback=false",
			"config.fastPath=true,config.cni.confDir=/data/conf,dacOverride=true,loadModules=false,admissionPolicy=false",
			`kubeAPIURL=https://192.0.2.7:6443,args={--iface=eth1},conflist=\{\},image.tag=v1,podAnnotations.a=b`,
		} {
			was, err := j.meaning(j.release, nil, j.deploy(render(j.release.Dir, values))[0])
			j.Lab.Must(err)
			now, err := j.meaning(today, nil, j.deploy(render(lab.Root(), values))[0])
			j.Lab.Must(err)
			wantKeysKept(j.t, values+": ", was, now)
		}
		render(lab.Root(), "hostInstall=true")
	})
}

func (j settingsJudge) help(version *lab.Release, command ...string) string {
	j.t.Helper()
	return j.Run(slices.Concat([]string{version.Binary(j.t, "k3snet-daemon")}, command, []string{"--help"})...)
}

var (
	commandList   = regexp.MustCompile(`Commands:\n(  .*\n)+`)
	listedCommand = regexp.MustCompile(`\n  (\S+)`)
	commandFlag   = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[\w-]+)( \S+)?  .*?(?:\(default "?([^"]*?)"?\))?$`)
)

// addCommand adds a command's flags, with their short forms and defaults, and the commands below it.
func (v vocabulary) addCommand(j settingsJudge, version *lab.Release, command ...string) {
	help, name := j.help(version, command...), strings.Join(command, " ")
	v["command "+name] = true
	for _, m := range listedCommand.FindAllStringSubmatch(commandList.FindString(help), -1) {
		v.addCommand(j, version, slices.Concat(command, m[1:])...)
	}
	if len(command) == 0 {
		return // the daemon's own flags are tried one by one
	}
	for _, m := range commandFlag.FindAllStringSubmatch(help, -1) {
		short, flag, placeholder, byDefault := m[1], name+" "+m[2], m[3], m[4]
		if placeholder == "" {
			v[flag+" is a switch"] = true
		} else {
			v[flag+" takes a value, by default "+byDefault] = true
		}
		if short != "" {
			v[flag+" is also "+short] = true
		}
	}
}

func TestCommandsOfReleaseStay(t *testing.T) {
	eachReleasesSettings(t, func(j settingsJudge) {
		was, now := vocabulary{}, vocabulary{}
		was.addCommand(j, j.release)
		now.addCommand(j, today)
		if !was["uninstall cluster --timeout takes a value, by default 2m0s"] {
			j.t.Errorf("the release's help was not understood: %v", was)
		}
		j.Lab.Must(now.includes(was))
	})
}
