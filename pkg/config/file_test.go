package config

import (
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	// The same cases on every run, unless -rapid.seed asks for others.
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// anyText draws a value for a flag, which is valid more often than not.
func anyText(t *rapid.T, f flagDef) string {
	ip := rapid.Custom(func(t *rapid.T) netip.Addr {
		n := rapid.SampledFrom([]int{4, 16}).Draw(t, "length")
		a, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.ByteRange(1, 120), n, n).Draw(t, "bytes"))
		return a
	})
	cidr := func() string {
		return netip.PrefixFrom(ip.Draw(t, "ip"), rapid.IntRange(8, 30).Draw(t, "bits")).Masked().String()
	}
	oneOf := func(texts ...string) string { return rapid.SampledFrom(texts).Draw(t, f.name) }
	switch {
	case f.name == "flannel-backend":
		return oneOf("none", "vxlan=VNI=9,DirectRouting=true", "wireguard-native=Mode=auto", "host-gw")
	case f.name == "flannel-opt":
		return oneOf("ipv6-masq", "external-ip=false,ipv6-masq=false", "external-ip")
	case f.arg == "":
		return oneOf("true", "false")
	case f.arg == "IP":
		return ip.Draw(t, "ip").String()
	case f.arg == "CIDR":
		return cidr()
	case f.arg == "WHERE":
		return oneOf("all", "primary", "::1", cidr())
	case f.arg == "N", f.arg == "PORT", f.arg == "TIME":
		return fmt.Sprint(rapid.IntRange(0, 65535).Draw(t, f.name))
	case f.arg == "LEVEL":
		return oneOf("0", "5")
	case strings.Contains(f.arg, "|"):
		return oneOf(strings.Split(f.arg, "|")...)
	}
	// Text that YAML could take for something else.
	return oneOf("", "null", "~", "no", "1e3", "0x1f", "a.io/x", "a: b", "a #b", "*a", "[a]", `a\/b`, "'", `"`, "<<", "2001-01-01", rapid.String().Draw(t, "text"))
}

func TestFlagsSurviveTheVersionedFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	var flags []flagDef
	for _, f := range newLoader().flags() {
		if !(setting{flag: f}).steers() {
			flags = append(flags, f)
		}
	}
	used := 0
	rapid.Check(t, func(t *rapid.T) {
		args := []string{"--write-config-to", path}
		for _, f := range rapid.Permutation(flags).Draw(t, "order")[:rapid.IntRange(0, len(flags)).Draw(t, "count")] {
			more := append(args[:len(args):len(args)], dashed(f.name)+"="+anyText(t, f))
			if _, err := Load(more[2:], nil); err == nil {
				args = more
				used++
			}
		}
		first, err := Load(args, nil)
		if err != nil {
			t.Fatal(err)
		}
		if err := first.Write(io.Discard); err != nil {
			t.Fatal(err)
		}
		second, err := Load([]string{"--config", path}, nil)
		if err != nil || !reflect.DeepEqual(first.Config, second.Config) {
			t.Fatalf("%q: %v; differs in %s", args, err, changes(first.Config, second.Config))
		}
	})
	if used < 1000 {
		t.Errorf("only %d flags were accepted", used)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	savers := map[string]func(string) string{
		"BOM":            func(s string) string { return "\ufeff" + s },
		"CRLF":           func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"UTF-16":         func(s string) string { return "\xff\xfe" + strings.Join(strings.Split(s, ""), "\x00") + "\x00" },
		"quoted numbers": func(s string) string { return strings.ReplaceAll(s, "4789", `"4789"`) },
		"stray spaces":   strings.NewReplacer("\n", " \t\n", `"10.`, `" 10.`, `/16"`, `/16 "`).Replace,
	}
	json := "{\n\t\"apiVersion\": \"k3snet.io/v1alpha1\", \"kind\": \"DaemonConfiguration\",\n\t\"clusterCIDRs\": [\"10.42.0.0/16\"],\n\t\"vxlan\": {\"port\": 4789}\n}\n"
	for _, file := range []struct{ flag, text string }{
		{"--config", header + "clusterCIDRs: [\"10.42.0.0/16\"]\nvxlan:\n  port: 4789\n"},
		{"--config", json},
		{"--flannel-conf", strings.Replace(k3sNetConf, `"vxlan"`, `"vxlan", "Port": 4789`, 1)},
	} {
		for name, save := range savers {
			got, err := Load([]string{file.flag, writeFile(t, save(file.text))}, nil)
			if err != nil || got.Config.VXLAN.Port != 4789 || !reflect.DeepEqual(got.Config.ClusterCIDRs, cidrs("10.42.0.0/16")) {
				t.Errorf("%s with %s: %v, %s", file.flag, name, err, got.Config.Redacted())
			}
		}
		large := writeFile(t, file.text+strings.Repeat("\n", maxFileSize))
		if _, err := Load([]string{file.flag, large}, nil); err == nil || !strings.Contains(err.Error(), "limit of 1 MiB") {
			t.Errorf("%s with a large file: %v", file.flag, err)
		}
	}
}

func TestExamplesLoadWithNoWarning(t *testing.T) {
	for pattern, flag := range map[string]string{"config-*.yaml": "--config", "net-conf*.json": "--net-config-path"} {
		paths, _ := filepath.Glob("../../conf/examples/" + pattern)
		if len(paths) == 0 {
			t.Errorf("no example matches %s", pattern)
		}
		for _, path := range paths {
			if got, err := Load([]string{flag, path}, nil); err != nil || len(got.Warnings) > 0 {
				t.Errorf("%s: %v, %q", path, err, got.Warnings)
			}
		}
	}
}

// survives checks that whatever is accepted is valid, and can be written and
// read back.
func survives(t *testing.T, in input) {
	first, err := in.load()
	if err != nil || first.Help || first.Version {
		return
	}
	first.Config.WireGuard.PSK, first.Config.Node.PodName, first.Config.Node.PodNamespace = "", "", ""
	text, err := first.Config.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	if second, err := (input{file: string(text)}).load(); err != nil || !reflect.DeepEqual(first.Config, second.Config) {
		t.Fatalf("%v; differs in %s", err, changes(first.Config, second.Config))
	}
}

func FuzzVersionedFile(f *testing.F) {
	all, err := flagDefaults().Marshal()
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(all))
	f.Add(header + "node: &n {interfaces: [a], interfaceRegexps: b, podCIDRs: 10.0.0.0/24, apiURL: h}")
	f.Fuzz(func(t *testing.T, text string) { survives(t, input{file: text}) })
}

func FuzzNetConf(f *testing.F) {
	f.Add(k3sNetConf)
	f.Add(netConf(`"Type": "wireguard", "PSK": "` + psk + `", "MTU": 1400`))
	f.Fuzz(func(t *testing.T, text string) { survives(t, input{netConf: text}) })
}

func FuzzArguments(f *testing.F) {
	f.Add("--ip-masq -v5 --iface eth0 --flannel-opt=ipv6-masq,external-ip=false --flannel-backend=vxlan=VNI=2", "FLANNELD_MTU=1400 NODE_NAME=a")
	f.Fuzz(func(t *testing.T, args, env string) { survives(t, input{args: args, env: env}) })
}
