package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/containernetworking/cni/pkg/types/create"

	"k3snet.io/k3snet/internal/pods"
)

const plain = `{
	"cniVersion": "1.1.0", "name": "cbr0", "type": "k3snet",
	"bridge": "cni0", "mtu": 1450, "hairpinMode": "none", "podCIDRs": ["10.42.1.0/24", "fd00:42::/64"], "bigTCP": true,
	"runtimeConfig": {
		"portMappings": [{"hostPort": 80, "containerPort": 8080, "protocol": "udp", "hostIP": "192.0.2.1"}],
		"bandwidth": {"ingressRate": 1000000000, "ingressBurst": 4294967295}
	}
}`

func environment(pairs ...string) func(string) string {
	env := map[string]string{"CNI_COMMAND": "ADD", "CNI_CONTAINERID": "c1", "CNI_IFNAME": "eth0", "CNI_NETNS": "/nonexistent"}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		env[key] = value
	}
	return func(key string) string { return env[key] }
}

// parseAll does all that ADD does before it touches the system.
func parseAll(conf, args string) (config, pods.Request, error) {
	c := &call{getenv: environment("CNI_ARGS=" + args), version: "1.1.0", stderr: io.Discard}
	var err error
	if c.conf, err = readConf(strings.NewReader(conf)); err != nil {
		return config{}, pods.Request{}, err
	}
	cfg, req, previous, err := c.parse()
	if err == nil {
		previous.about("eth0")
	}
	cfg.runtime = nil
	return cfg, req, err
}

func TestSpellingsReadTheSame(t *testing.T) {
	wantConfig, wantRequest, err := parseAll(plain, "")
	if got := fmt.Sprint(wantConfig.MTU, wantConfig.PodCIDRs, wantRequest.HostPorts, wantRequest.Bandwidth); err != nil ||
		got != "1450 [10.42.1.0/24 fd00:42::/64] [192.0.2.1:80->8080/udp] {1000000000 4294967295 0 0}" {
		t.Fatalf("got %s, %v", got, err)
	}
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + plain)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(plain) }
	for name, conf := range map[string]string{
		"BOM":            "\ufeff" + plain,
		"CRLF":           edit("\n", "\r\n"),
		"UTF-16":         string(wide),
		"quoted numbers": edit("1450", `"1450"`, "8080", `" 8080"`, "true", `"True"`),
		"exponents":      edit("1000000000", "1e+09", "4294967295", "4.294967295e+09"),
		"stray spaces":   edit(`"cni0"`, `" cni0 "`, `"mtu"`, `"mtu "`, `0/24"`, `0/24\t"`, `"192.0.2.1"`, `" 192.0.2.1"`),
		"case":           edit("hostPort", "HostPort", "ingress", "Ingress", "udp", "UDP", "none", "None", "podCIDRs", "podCidrs"),
		"runtime's keys": edit(`"bridge"`, `"ipam": {}, "dns": {}, "cni.dev/other": 1, "disableGC": true, "capabilities": {"ips": true}, "bridge"`),
	} {
		if cfg, req, err := parseAll(conf, ""); err != nil || !reflect.DeepEqual(cfg, wantConfig) || !reflect.DeepEqual(req, wantRequest) {
			t.Errorf("%s: got %+v, %+v, %v", name, cfg, req, err)
		}
	}
}

func TestRequestedAddressesComeFromEverySource(t *testing.T) {
	_, req, err := parseAll(`{"name": "n", "args": {"cni": {"ips": ["10.0.0.5"]}}, "runtimeConfig": {"ips": ["10.0.0.5/24"]}}`,
		"IgnoreUnknown=1;K8S_POD_NAME=web;IP=fd00::5;MAC=02:00:00:00:00:05;K8S_POD_NAMESPACE=shop")
	if got := fmt.Sprintln(req.Addresses, req.MAC, req.Namespace, req.Name); err != nil || got != "[10.0.0.5 fd00::5] 02:00:00:00:00:05 shop web\n" {
		t.Errorf("got %s, %v", got, err)
	}
}

// Each is refused before the plugin changes anything.
func TestErrors(t *testing.T) {
	with := func(old, replacement string) string { return strings.Replace(plain, old, replacement, 1) }
	standIn := func(keys string) string {
		return `{"cniVersion": "1.1.0", "name": "n", "type": "bridge", ` + keys + "}"
	}
	hostLocal := func(keys string) string { return standIn(`"ipam": {"type": "host-local", ` + keys + "}") }
	for _, c := range []struct {
		conf, env string
		code      uint
		want      string
	}{
		{plain, "CNI_COMMAND=add", 4, "CNI_COMMAND"},
		{plain, "CNI_COMMAND=", 4, "CNI_COMMAND"},
		{plain, "CNI_NETNS=", 4, "CNI_NETNS must be set"},
		{plain, "CNI_NETNS=/nonexistent", 4, "CNI_NETNS: open /nonexistent"},
		{plain, "CNI_CONTAINERID=../x", 4, "CNI_CONTAINERID"},
		{plain, "CNI_CONTAINERID=" + strings.Repeat("a", 201), 4, "CNI_CONTAINERID"},
		{plain, "CNI_IFNAME=eth%d", 4, "CNI_IFNAME"},
		{plain, "CNI_IFNAME=sixteen-letters-", 4, "CNI_IFNAME"},
		{plain, "CNI_ARGS=IP=nonsense", 4, "CNI_ARGS"},
		{plain, "CNI_ARGS=stray", 4, "KEY=VALUE"},
		{"", "", 6, "unexpected end"},
		{"[]", "", 6, "not a JSON object"},
		{with(`"bigTCP": true,`, `"bigTCP": true,,`), "", 6, "line 3"},
		{plain + strings.Repeat(" ", maxConf), "", 6, "limit of 1 MiB"},
		{with("1.1.0", "0.5.0"), "", 1, `"0.5.0"`},
		{with("1.1.0", "0.3.1"), "CNI_COMMAND=CHECK", 1, "0.4.0 or later"},
		{with("1.1.0", "1.0.0"), "CNI_COMMAND=GC", 1, "1.1.0 or later"},
		{with(`"mtu"`, `"ipMasq": true, "mtu"`), "", 2, `"ipMasq" with value true`},
		{with(`"mtu"`, `"ipam": {"type": "host-local"}, "mtu"`), "", 2, "give podCIDRs"},
		{with(`"mtu"`, `"MTU": 9000, "mtu"`), "", 7, "given twice"},
		{with(`"mtu"`, `"prevResult": {"ips": [null]}, "mtu"`), "", 7, "prevResult"},
		{with("cbr0", "../etc"), "", 7, "name"},
		{with("cni0", "a b"), "", 7, "bridge"},
		{with("1450", "14.5"), "", 7, "whole number"},
		{with("1450", "-1"), "", 7, "whole number"},
		{with("1450", "99999999999999"), "", 7, "between 68 and 65535"},
		{with("1450", "1200"), "", 7, "needs 1280"},
		{with(`"none"`, "true"), "", 7, "hairpinMode"},
		{with("none", "always"), "", 7, "promiscuous-bridge"},
		{with("10.42.1.0/24", "10.42.1.1/24"), "", 7, "write 10.42.1.0/24"},
		{with("10.42.1.0/24", "10.42.1.0/31"), "", 7, "too small"},
		{with("10.42.1.0/24", "10.42.1.0"), "", 7, "not a range"},
		{with("fd00:42::/64", "10.42.2.0/24"), "", 7, "second of its family"},
		{with(`["10.42.1.0/24", "fd00:42::/64"]`, `"10.42.1.0/24"`), "", 7, "podCIDRs"},
		{with(`["10.42.1.0/24", "fd00:42::/64"]`, `[]`), "", 7, "podCIDRs is empty"},
		{with("8080", "65536"), "", 7, "between 1 and 65535"},
		{with("udp", "icmp"), "", 7, "tcp, udp or sctp"},
		{with("192.0.2.1", `x\" -j ACCEPT`), "", 7, "not an IP address"},
		{with(`"mtu"`, `"cni.dev/valid-attachments": [{"id": "x"}], "mtu"`), "CNI_COMMAND=GC", 7, "needs a containerID"},
		{standIn(`"vlan": 100`), "", 2, `"vlan" with value 100`},
		{standIn(`"macspoofchk": true`), "", 2, `"macspoofchk"`},
		{standIn(`"ipMasq": true, "isGatway": true`), "", 2, `"isGatway"`},
		{standIn(`"ipMasq": true, "hairpinMode": "none"`), "", 7, "not true or false"},
		{standIn(`"hairpinMode": true, "promiscMode": true`), "", 7, "exclude each other"},
		{standIn(`"ipMasqBackend": "pf"`), "", 7, "ipMasqBackend"},
		{standIn(`"ipam": {"subnet": "10.0.0.0/24"}`), "", 7, "no type"},
		{standIn(`"ipam": {"type": "../sh"}`), "", 7, "ipam's type"},
		{standIn(`"ipam": {"type": "bridge"}`), "", 7, "would run itself"},
		{hostLocal(`"routes": []`), "", 7, "needs a subnet"},
		{hostLocal(`"subnet": "10.0.0.0/24", "exclude": ["10.0.0.4"]`), "", 2, `ipam: unsupported key "exclude"`},
		{hostLocal(`"subnet": "10.0.0.0/24", "routes": [null]`), "", 7, "null"},
		{hostLocal(`"subnet": "10.0.0.0/24", "dataDir": "leases"`), "", 7, "absolute"},
		{hostLocal(`"subnet": "10.0.0.0/24", "resolvConf": "/nonexistent"`), "", 5, "resolvConf"},
		{hostLocal(`"subnet": "10.0.0.0/24", "ranges": [[{"subnet": "10.0.0.0/16"}]]`), "", 7, "overlaps"},
		{hostLocal(`"ranges": [[{"subnet": "10.0.0.0/24"}, {"subnet": "fd00::/64"}]]`), "", 7, "each family its own"},
		{hostLocal(`"ranges": [[]]`), "", 7, "empty"},
		{hostLocal(`"ranges": [[{}]]`), "", 7, "not an IPv4 or IPv6 range"},
	} {
		var stdout, stderr bytes.Buffer
		exit := run(nil, environment(c.env), strings.NewReader(c.conf), &stdout, &stderr)
		var got struct {
			CNIVersion, Msg string
			Code            uint
		}
		if err := json.Unmarshal(stdout.Bytes(), &got); err != nil || exit != 1 || got.Code != c.code || got.CNIVersion == "" || !strings.Contains(got.Msg, c.want) {
			t.Errorf("want code %d with %q; got exit %d, %s", c.code, c.want, exit, &stdout)
		}
	}
}

func TestOnlyTheBridgePluginsKeysMakeAStandIn(t *testing.T) {
	for keys, want := range map[string]bool{
		`"bridge": "br0", "mtu": 1400`: false, `"ipam": {}`: false, `"ipam": null, "hairpinMode": null`: false, `"hairpinMode": "none"`: false,
		`"hairpinMode": false`: true, `"isGateway": false`: true, `"ipam": {"type": ""}`: true,
		`"vlan": 0, "vlanTrunk": [ ], "macspoofchk": false, "preserveDefaultVlan": true, "deviceID": "", "other": null`: true,
	} {
		if cfg, _, err := parseAll(`{"name": "n", `+keys+"}", ""); err != nil || cfg.StandIn != want || cfg.Standalone != want {
			t.Errorf("%s: got %+v, %v", keys, cfg, err)
		}
	}
}

func TestVersion(t *testing.T) {
	var stdout bytes.Buffer
	const want = `{"cniVersion":"1.1.0","supportedVersions":["0.1.0","0.2.0","0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]}` + "\n"
	if exit := run(nil, environment("CNI_COMMAND=VERSION"), nil, &stdout, nil); exit != 0 || stdout.String() != want {
		t.Errorf("exit %d, %s", exit, &stdout)
	}
}

// The CNI library must read each version's result, and write the same back.
func TestResultsAreTheLibrarys(t *testing.T) {
	for _, version := range versions[slices.Index(versions, "0.3.0"):] {
		c, r := &call{version: version}, &result{}
		c.addInterface(r, pods.Interface{Name: "eth0", MAC: []byte{2, 0, 0, 0, 0, 1}, MTU: 1450}, "/run/netns/p")
		address := pods.Address{Prefix: netip.MustParsePrefix("fd00::2/64"), Gateway: netip.MustParseAddr("fd00::1")}
		r.addAddress(address)
		out, _ := c.output(r)
		data, _ := json.Marshal(out)
		theirs, err := create.Create(version, data)
		if err != nil {
			t.Fatalf("%s: %v", version, err)
		}
		again, _ := json.Marshal(theirs)
		c.conf = object{{"prevResult", again}}
		back, err := c.previous()
		hasFamily, hasMTU := bytes.Contains(data, []byte(`"version":"6"`)), bytes.Contains(data, []byte(`"mtu":1450`))
		if err != nil || !slices.Equal(back.about("eth0").Addresses, []pods.Address{address}) ||
			hasFamily != (version < "1") || hasMTU != (version == "1.1.0") {
			t.Errorf("%s: %s came back as %s, %v", version, data, again, err)
		}
	}
}

// Every pod pays for what the plugin links: client-go alone would add 10 ms.
func TestImportsStayLight(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !bytes.Contains(out, []byte("internal/pods")) {
		t.Fatalf("go list: %v: %s", err, out)
	}
	for name := range strings.FieldsSeq(string(out)) {
		if strings.Contains(name, "k8s.io/") || name == "net/http" || strings.Contains(name, "k3snet/daemon") {
			t.Errorf("the plugin imports %s", name)
		}
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(plain, "IP=10.42.1.9;MAC=02:00:00:00:00:01")
	f.Add(`{"name": "n", "runtimeConfig": {"ipRanges": [[{"subnet": "10.0.0.0/24", "gateway": "10.0.0.9"}]]}}`, "")
	f.Add(`{"name": "n", "prevResult": {"interfaces": [{"name": "eth0", "sandbox": "x"}], "ips": [{"interface": 7}, {"interface": 0}], "routes": [{}]}}`, ";")
	f.Add(`{"name": "n", "ipMasq": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.0.0.0/24"}]], "routes": [{}]}}`, "")
	f.Fuzz(func(t *testing.T, conf, args string) {
		cfg, _, err := parseAll(conf, args)
		if err != nil {
			if code := codeOf(err); code != 2 && code != 4 && code != 6 && code != 7 {
				t.Fatalf("code %d: %v", code, err)
			}
		} else if !isIdentifier(cfg.Name) || strings.ContainsAny(cfg.Bridge, "/ \n\"") {
			t.Fatalf("accepted %+v", cfg)
		}
	})
}
