package config

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

const (
	header = "apiVersion: k3snet.io/v1alpha1\nkind: DaemonConfiguration\n"
	psk    = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="

	stockNetConf = `{
  "Network": "10.244.0.0/16",
  "EnableNFTables": false,
  "Backend": {
    "Type": "vxlan"
  }
}`
	k3sNetConf = "{\n\t\"Network\": \"10.42.0.0/16\",\n\t\"EnableIPv6\": false,\n\t\"EnableIPv4\": true,\n\t\"IPv6Network\": \"::/0\",\n\t\"Backend\": {\n\t\"Type\": \"vxlan\"\n}\n}\n"
)

// input is a command line. The file's text is reached through --config, and
// netConf's through --net-config-path.
type input struct{ args, env, file, netConf string }

func (in input) load() (Loaded, error) {
	l := newLoader()
	l.read = func(path string) ([]byte, error) {
		if text := map[string]string{"config.yaml": in.file, "net-conf.json": in.netConf}[path]; text != "" {
			return []byte(text), nil
		}
		return nil, errors.New("no file " + path)
	}
	args := strings.Fields(in.args)
	if in.file != "" {
		args = append(args, "--config=config.yaml")
	}
	if in.netConf != "" {
		args = append(args, "--net-config-path=net-conf.json")
	}
	return l.load(args, strings.Fields(in.env), nil)
}

func netConf(backend string) string {
	return `{"Network": "10.42.0.0/16", "Backend": {` + backend + `}}`
}

func cidrs(texts ...string) (ranges []netip.Prefix) {
	for _, s := range texts {
		ranges = append(ranges, netip.MustParsePrefix(s))
	}
	return ranges
}

func writeFile(t testing.TB, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// changes lists the settings in which c differs from base.
func changes(base, c Config) string {
	before := strings.Fields(base.Redacted())
	return strings.Join(slices.DeleteFunc(strings.Fields(c.Redacted()), func(s string) bool { return slices.Contains(before, s) }), " ")
}

// TestEachOption ties every option, in all three spellings, to its field.
func TestEachOption(t *testing.T) {
	addr := netip.MustParseAddr
	cases := map[string]struct {
		text string
		edit func(*Config)
	}{
		"mode":                 {"custom", func(c *Config) { c.Mode = ModeCustom }},
		"backend":              {"host-gw", func(c *Config) { c.Backend = BackendHostGW }},
		"clusterCIDRs":         {"10.0.0.0/8,fd00::/48", func(c *Config) { c.ClusterCIDRs = cidrs("10.0.0.0/8", "fd00::/48") }},
		"families.ipv4":        {"false", func(c *Config) { c.Families.IPv4 = false }},
		"families.ipv6":        {"false", func(c *Config) { c.Families.IPv6 = false }},
		"externalIP":           {"true", func(c *Config) { c.ExternalIP = true }},
		"bridge":               {"cbr0", func(c *Config) { c.Bridge = "cbr0" }},
		"hairpinMode":          {"none", func(c *Config) { c.HairpinMode = "none" }},
		"mtu":                  {"1400", func(c *Config) { c.MTU = 1400 }},
		"underlayMTU":          {"9000", func(c *Config) { c.UnderlayMTU = 9000 }},
		"blackholeRoute":       {"true", func(c *Config) { c.BlackholeRoute = true }},
		"fastPath":             {"true", func(c *Config) { c.FastPath = true }},
		"bigTCP":               {"true", func(c *Config) { c.BigTCP = true }},
		"networkPolicy":        {"true", func(c *Config) { c.NetworkPolicy = true }},
		"networkPolicyAudit":   {"true", func(c *Config) { c.NetworkPolicyAudit = true }},
		"networkPolicyRouters": {"vpn,edge-1", func(c *Config) { c.NetworkPolicyRouters = []string{"vpn", "edge-1"} }},
		"multicast":            {"true", func(c *Config) { c.Multicast = true }},
		"bgp.asn":              {"AS4200000000", func(c *Config) { c.BGP.ASN = 4200000000 }},
		"bgp.peers": {"Gateway6=7,192.0.2.1=8@192.0.2.0/24", func(c *Config) {
			c.BGP.Peers = []BGPPeer{{Address: addr("::"), ASN: 7}, {addr("192.0.2.1"), 8, cidrs("192.0.2.0/24")[0]}}
		}},
		"bgp.passwordFile":              {"/p", func(c *Config) { c.BGP.PasswordFile = "/p" }},
		"bgp.communities":               {"1:2,No-Export", func(c *Config) { c.BGP.Communities = []string{"1:2", "no-export"} }},
		"bgp.serviceCIDRs":              {"10.43.0.0/16", func(c *Config) { c.BGP.ServiceCIDRs = cidrs("10.43.0.0/16") }},
		"bgp.holdTime":                  {"9", func(c *Config) { c.BGP.HoldTime = 9 * time.Second }},
		"bgp.restartTime":               {"0", func(c *Config) { c.BGP.RestartTime = 0 }},
		"node.name":                     {"Worker-1", func(c *Config) { c.Node.Name = "worker-1" }},
		"node.kubeconfig":               {"/k", func(c *Config) { c.Node.Kubeconfig = "/k" }},
		"node.apiURL":                   {"10.0.0.1:6443", func(c *Config) { c.Node.APIURL = "https://10.0.0.1:6443" }},
		"node.nodesFile":                {"/n", func(c *Config) { c.Node.NodesFile = "/n" }},
		"node.interfaces":               {"eth1,FD00::1", func(c *Config) { c.Node.Interfaces = []string{"eth1", "fd00::1"} }},
		"node.interfaceRegexps":         {"e{1,2}", func(c *Config) { c.Node.InterfaceRegexps = []string{"e{1,2}"} }},
		"node.interfaceCanReach":        {"192.0.2.1", func(c *Config) { c.Node.InterfaceCanReach = addr("192.0.2.1") }},
		"node.publicIP":                 {"192.0.2.2", func(c *Config) { c.Node.PublicIP = addr("192.0.2.2") }},
		"node.masqueradeAddresses":      {"192.0.2.9", func(c *Config) { c.Node.MasqueradeAddresses = []netip.Addr{addr("192.0.2.9")} }},
		"node.publicIPv6":               {"fd00::2", func(c *Config) { c.Node.PublicIPv6 = addr("fd00::2") }},
		"node.podCIDRs":                 {"10.1.0.0/24", func(c *Config) { c.Node.PodCIDRs = cidrs("10.1.0.0/24") }},
		"node.takeover":                 {"true", func(c *Config) { c.Node.Takeover = true }},
		"node.skipRolloutCheck":         {"true", func(c *Config) { c.Node.SkipRolloutCheck = true }},
		"vxlan.vni":                     {"4096", func(c *Config) { c.VXLAN.VNI = 4096 }},
		"vxlan.port":                    {"4789", func(c *Config) { c.VXLAN.Port = 4789 }},
		"vxlan.gbp":                     {"true", func(c *Config) { c.VXLAN.GBP = true }},
		"vxlan.directRouting":           {"true", func(c *Config) { c.VXLAN.DirectRouting = true }},
		"vxlan.peerFilter":              {"false", func(c *Config) { c.VXLAN.PeerFilter = false }},
		"vxlan.extraPeerCIDRs":          {"192.0.2.0/24", func(c *Config) { c.VXLAN.ExtraPeerCIDRs = cidrs("192.0.2.0/24") }},
		"vxlan.conntrack":               {"true", func(c *Config) { c.VXLAN.Conntrack = true }},
		"vxlan.checksumOffload":         {"false", func(c *Config) { c.VXLAN.ChecksumOffload = false }},
		"wireguard.port":                {"1", func(c *Config) { c.WireGuard.Port = 1 }},
		"wireguard.portV6":              {"2", func(c *Config) { c.WireGuard.PortV6 = 2 }},
		"wireguard.mode":                {"IPv6", func(c *Config) { c.WireGuard.Mode = WireGuardIPv6 }},
		"wireguard.encryption":          {"preferred", func(c *Config) { c.WireGuard.Encryption = EncryptionPreferred }},
		"wireguard.keepalive":           {"1m", func(c *Config) { c.WireGuard.Keepalive = time.Minute }},
		"wireguard.pskFile":             {"/p", func(c *Config) { c.WireGuard.PSKFile = "/p" }},
		"wireguard.keyFile":             {"/w", func(c *Config) { c.WireGuard.KeyFile = "/w" }},
		"masquerade.ipv4":               {"false", func(c *Config) { c.Masquerade.IPv4 = false }},
		"masquerade.ipv6":               {"true", func(c *Config) { c.Masquerade.IPv6 = true }},
		"masquerade.nonMasqueradeCIDRs": {"0.0.0.0/0", func(c *Config) { c.Masquerade.NonMasqueradeCIDRs = cidrs("0.0.0.0/0") }},
		"masquerade.randomPorts":        {"all", func(c *Config) { c.Masquerade.RandomPorts = RandomPortsAll }},
		"firewall.mode":                 {"iptables", func(c *Config) { c.Firewall.Mode = FirewallIPTables }},
		"firewall.acceptRouted":         {"true", func(c *Config) { c.Firewall.AcceptRouted = true }},
		"firewall.acceptForward":        {"false", func(c *Config) { c.Firewall.AcceptForward = false }},
		"hostPortAddresses":             {"primary,192.0.2.9", func(c *Config) { c.HostPorts.Primary, c.HostPorts.CIDRs = true, cidrs("192.0.2.9/32") }},
		"hostPortLoopback":              {"true", func(c *Config) { c.HostPorts.Loopback = true }},
		"cni.binDir":                    {"/b", func(c *Config) { c.CNI.BinDir = "/b" }},
		"cni.confDir":                   {"/c", func(c *Config) { c.CNI.ConfDir = "/c" }},
		"cni.confFile":                  {"/f", func(c *Config) { c.CNI.ConfFile = "/f" }},
		"subnetFile":                    {"/s", func(c *Config) { c.SubnetFile = "/s" }},
		"annotationPrefix":              {"a.io/net", func(c *Config) { c.AnnotationPrefix = "a.io/net-" }},
		"setNetworkUnavailable":         {"false", func(c *Config) { c.SetNetworkUnavailable = false }},
		"health.port":                   {"0", func(c *Config) { c.Health.Port = 0 }},
		"health.bind":                   {"eth0,10.0.0.0/8", func(c *Config) { c.Health.Bind = []string{"eth0", "10.0.0.0/8"} }},
		"metrics.port":                  {"9000", func(c *Config) { c.Metrics.Port = 9000 }},
		"metrics.bind":                  {"all", func(c *Config) { c.Metrics.Bind = []string{"0.0.0.0", "::"} }},
		"verbosity":                     {"5", func(c *Config) { c.Verbosity = 5 }},
	}
	for _, o := range new(Config).options() {
		tc, ok := cases[o.key]
		if !ok {
			t.Errorf("%s has no case", o.key)
			continue
		}
		check := func(in input, want Config) {
			tc.edit(&want)
			if want.NetworkPolicyAudit || want.NetworkPolicyRouters != nil {
				want.NetworkPolicy = true
				if in.file == "" {
					in.args += " --network-policy"
				} else {
					in.file += "\nnetworkPolicy: true"
				}
			}
			if strings.HasPrefix(o.key, "bgp.") && want.BGP.ASN == 0 {
				want.BGP.ASN, in.args = 1, in.args+" --bgp-asn=1"
			}
			if want.BGP.ASN != 0 && want.BGP.Peers == nil {
				want.BGP.Peers, in.args = []BGPPeer{{Address: addr("0.0.0.0"), ASN: 2}}, in.args+" --bgp-peer=gateway=2"
			}
			if got, err := in.load(); err != nil || !reflect.DeepEqual(got.Config, want) {
				t.Errorf("%+v: %v; differs in %s", in, err, changes(want, got.Config))
			}
		}
		check(input{args: "--" + o.flag + "=" + tc.text}, flagDefaults())
		check(input{args: "-" + o.flag + "=" + tc.text}, flagDefaults())
		check(input{env: envName(o.flag) + "=" + tc.text}, flagDefaults())
		check(input{file: header + strings.Replace(o.key, ".", ":\n  ", 1) + ": '" + tc.text + "'"}, Default())

		for _, beside := range []input{{args: "--" + o.flag + "=" + tc.text, file: header}, {env: envName(o.flag) + "=" + tc.text, file: header}} {
			if o.scope == perNode {
				check(beside, Default())
			} else if _, err := beside.load(); err == nil || !strings.Contains(err.Error(), "set "+o.key+" in config.yaml") {
				t.Errorf("%+v: got %v", beside, err)
			}
		}
	}
}

func TestSpellingsAndPrecedence(t *testing.T) {
	const v4 = "clusterCIDRs=10.42.0.0/16 families.ipv6=false"
	for _, tc := range []struct {
		input
		want    string // what differs from the defaults
		warning string
	}{
		// flanneld.
		{input{args: "--ip-masq --kube-subnet-mgr --healthz-port=8081", env: "POD_NAME=p POD_NAMESPACE=ns EVENT_QUEUE_DEPTH=5000", netConf: stockNetConf},
			"clusterCIDRs=10.244.0.0/16 families.ipv6=false masquerade.ipv6=true health.port=8081 health.bind=0.0.0.0,:: pod=ns/p", "EVENT_QUEUE_DEPTH has no effect"},
		{input{args: "-ip-masq=false -v 3"}, "masquerade.ipv4=false verbosity=3", ""},
		{input{args: "-v5"}, "verbosity=5", ""},
		{input{args: "--iface b --iface=a --flannel-iface c"}, "node.interfaces=b,a,c", ""},
		{input{args: "--iface= --public-ip= --subnet-file="}, `subnetFile=""`, ""},
		{input{args: "--kubeconfig-file /k --node-name n"}, "node.name=n node.kubeconfig=/k", ""},
		{input{args: "--ip-masq-fully-random-disable"}, "masquerade.randomPorts=none", ""},
		{input{args: "--ip-masq-fully-random-disable=false"}, "masquerade.randomPorts=all", ""},
		{input{args: "--healthz-port=1 --healthz-ip=10.0.0.1"}, "health.port=1 health.bind=10.0.0.1", ""},
		{input{args: "--healthz-port=1", env: "FLANNELD_HEALTHZ_IP=10.0.0.1"}, "health.port=1 health.bind=10.0.0.1", ""},
		{input{args: "--healthz-ip=0.0.0.0"}, "health.bind=0.0.0.0,::", ""},
		{input{args: "--healthz-port=0"}, "health.port=0", ""},
		{input{args: "--kube-annotation-prefix=a.io"}, "annotationPrefix=a.io/", ""},
		{input{args: "--iptables-resync 10"}, "", "--iptables-resync has no effect"},
		{input{env: "WIREGUARD_KEY_FILE=/w"}, "wireguard.keyFile=/w", "no effect with the vxlan backend"},
		{input{env: "FLANNELD_IP_MASQ= FLANNELD_IPMASQ=true"}, "", "did you mean FLANNELD_IP_MASQ?"},
		{input{env: "FLANNELD_VERSION=1"}, "", `"FLANNELD_VERSION" has no effect`},
		{input{env: "POD_NAME=p"}, "", "without POD_NAMESPACE"},

		// net-conf.json.
		{input{netConf: k3sNetConf}, v4, ""},
		{input{netConf: `{"network": "10.42.0.1/16", "backend": {"type": "VXLAN", "vni": "7", "port": 0, "MTU": 1400, "DirectRouting": true, "GBP": true}}`},
			v4 + " underlayMTU=1400 vxlan.vni=7 vxlan.gbp=true vxlan.directRouting=true", "is read as 10.42.0.0/16"},
		{input{netConf: `{"Network": "0.0.0.0/0", "EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fd00::/56", "EnableNFTables": true, "Backend": {"Type": "alloc"}}`},
			"backend=external clusterCIDRs=fd00::/56 families.ipv4=false firewall.mode=nftables", ""},
		{input{netConf: netConf(`"Type": "wireguard", "PSK": "` + psk + `", "ListenPort": 1, "ListenPortV6": 2, "Mode": "auto", "PersistentKeepaliveInterval": 0`)},
			"backend=wireguard " + v4 + " wireguard.port=1 wireguard.portV6=2 wireguard.mode=auto wireguard.keepalive=0s wireguard.psk=REDACTED", ""},
		{input{netConf: `{"IPv6Network": "fd00::/56", "Backend": {"Type": "vxlan"}}`}, "families.ipv6=false", "line 1: IPv6Network has no effect, since EnableIPv6"},
		{input{netConf: netConf(`"Type": "host-gw", "MTU": 1400`)}, "backend=host-gw " + v4, "Backend.MTU has no effect with the host-gw backend"},
		{input{netConf: netConf(`"Type": "vxlan", "DirectRoute": true`)}, v4, `unknown key "DirectRoute" has no effect; did you mean "DirectRouting"?`},
		{input{netConf: netConf(`"Type": "vxlan", "Learning": true`)}, v4, "Learning has no effect"},
		{input{netConf: `{"SubnetLen": 26, "Backend": {"Type": "vxlan"}}`}, "families.ipv6=false", "SubnetLen has no effect"},

		// k3s.
		{input{args: "--flannel-opt=ipv6-masq,external-ip"}, "externalIP=true masquerade.ipv6=true", ""},
		{input{args: "--flannel-opt=ipv6-masq=true"}, "masquerade.ipv6=true", ""},
		{input{args: "--flannel-opt=ipv6-masq=true,external-ip=false"}, "masquerade.ipv6=true", ""},
		{input{args: "--flannel-opt=ipv6-masq --flannel-opt=external-ip"}, "externalIP=true masquerade.ipv6=true", ""},
		{input{args: "--flannel-opt=ipv6-masq --flannel-opt=external-ip=false"}, "masquerade.ipv6=true", ""},
		{input{args: "--flannel-ipv6-masq"}, "masquerade.ipv6=true", "deprecated; use --flannel-opt=ipv6-masq"},
		{input{args: "--flannel-external-ip"}, "externalIP=true", "deprecated; use --flannel-opt=external-ip"},
		{input{args: "--flannel-backend=none"}, "mode=disabled", ""},
		{input{args: "--flannel-cni-conf=/f"}, "cni.confFile=/f", ""},
		{input{args: "--flannel-conf=net-conf.json", netConf: k3sNetConf}, v4, ""},
		{input{args: "--flannel-backend=wireguard-native=Mode=ipv4,PersistentKeepaliveInterval=10 --cluster-cidr=10.42.0.0/16"},
			"backend=wireguard " + v4 + " wireguard.mode=ipv4 wireguard.keepalive=10s", "deprecated"},

		// Precedence.
		{input{args: "--mtu=1300", env: "FLANNELD_MTU=1400"}, "mtu=1300", ""},
		{input{args: "--iface=a", env: "FLANNELD_IFACE=b"}, "node.interfaces=a", ""},
		{input{env: "FLANNELD_BACKEND=host-gw", netConf: k3sNetConf}, "backend=host-gw " + v4, ""},
		{input{args: "--flannel-backend=host-gw", netConf: `{"Network": "10.42.0.0/16"}`}, "backend=host-gw " + v4, ""},
		{input{args: "--cluster-cidr=10.1.0.0/16,fd00::/56", netConf: k3sNetConf}, "clusterCIDRs=10.1.0.0/16,fd00::/56", ""},
		{input{args: "--flannel-opt=ipv6-masq=false --ip-masq"}, "", ""},
		{input{args: "--ip-masq --flannel-opt=ipv6-masq=false"}, "", ""},
		{input{args: "--ip-masq", env: "FLANNELD_IPV6_MASQ=false"}, "masquerade.ipv6=true", ""},
		{input{args: "--mtu=1300 --mtu=1400"}, "mtu=1400", "more than once"},
		{input{args: "--hostname-override=a", env: "NODE_NAME=b"}, "node.name=a", ""},
		{input{env: "NODE_NAME=b", file: header + "node: {name: c}"}, "node.name=b", ""},
		{input{args: "--iface=a", file: header + "node: {interfaces: [b, c]}"}, "node.interfaces=a", ""},
		{input{args: "--healthz-port=1", file: header + "health: {bind: eth0}"}, "health.port=1 health.bind=eth0", ""},
		{input{args: "--wireguard-psk-file=/p", netConf: netConf(`"Type": "wireguard", "PSK": "` + psk + `"`)}, "backend=wireguard " + v4 + " wireguard.pskFile=/p", ""},
		{input{args: "--write-config-to=-", env: "NODE_NAME=b POD_NAME=p POD_NAMESPACE=ns"}, "", ""},
		{input{args: "--write-config-to=- --public-ip=192.0.2.1"}, "node.publicIP=192.0.2.1", "fits this node only"},

		// The versioned file.
		{input{file: header + "clusterCIDRs: 10.42.0.0/16\nvxlan:\nnode: {name: }\n"}, v4, ""},
		{input{file: header + "health: &h {port: 1}\nmetrics: *h\n"}, "health.port=1 metrics.port=1", ""},
		{input{file: header + "hostPortAddresses: [all]"}, "hostPortAddresses=0.0.0.0/0,::/0", ""},
		{input{args: "--kube-subnet-mgr", file: header}, "", "no effect with --config"},
	} {
		base := flagDefaults()
		if tc.file != "" {
			base = Default()
		}
		got, err := tc.load()
		if err != nil {
			t.Errorf("%+v: %v", tc.input, err)
			continue
		}
		if diff := changes(base, got.Config); diff != tc.want {
			t.Errorf("%+v:\n got %s\nwant %s", tc.input, diff, tc.want)
		}
		if all := strings.Join(got.Warnings, "\n"); !strings.Contains(all, tc.warning) || tc.warning == "" && all != "" {
			t.Errorf("%+v: warnings %q, want %q", tc.input, all, tc.warning)
		}
	}
}

// TestOneFaultOneMessage also checks that no message repeats a secret.
func TestOneFaultOneMessage(t *testing.T) {
	for in, want := range map[input]string{
		{args: "--ip-masq false"}:                                                           "write --ip-masq=false",
		{args: "--ip-masq=maybe"}:                                                           `--ip-masq: "maybe" is neither`,
		{args: "--bakend vxlan"}:                                                            `unknown flag "--bakend"; did you mean --backend?`,
		{args: "-vxlan-prot=1"}:                                                             "did you mean --vxlan-port?",
		{args: "-vxlanport"}:                                                                "did you mean --vxlan-port?",
		{args: "run"}:                                                                       `unexpected argument "run"`,
		{args: "--iface --ip-masq"}:                                                         "--iface: needs a value",
		{args: "--iface=10.0.0.256"}:                                                        "not an IP address",
		{args: "--iface-regex=("}:                                                           "missing closing )",
		{args: "--mtu -1"}:                                                                  "from 68 to 65535",
		{args: "--vxlan-vni=010"}:                                                           "octal",
		{args: "--vxlan-vni=10000000"}:                                                      "from 1 to 9999999",
		{args: "--public-ip=fd00::1"}:                                                       "--public-ipv6",
		{args: "--bridge=a;b"}:                                                              "not a name for a bridge",
		{args: "--bridge=k3snet.1"}:                                                         "another device",
		{args: "--health-bind=127.0.0.1:80"}:                                                "has a port",
		{args: "--wireguard-keepalive=1.5s"}:                                                "whole seconds",
		{args: "--kube-annotation-prefix=a/b/c"}:                                            "cannot start an annotation's key",
		{args: "--kube-api-url=https://u:secret@h"}:                                         "holds a login",
		{args: "--cluster-cidr=0.0.0.0/0"}:                                                  "reserved range",
		{args: "--pod-cidr=10.0.0.0/31"}:                                                    "no room",
		{args: "--etcd-password=secret"}:                                                    "--etcd-password: etcd is not offered",
		{args: "--kube-subnet-mgr=false"}:                                                   "false selects etcd",
		{args: "--vpn-auth=secret"}:                                                         "tailscale backend is not offered",
		{args: "--flannel-backend=ipsec"}:                                                   "use wireguard",
		{args: "--flannel-backend=vxlan=VNI"}:                                               "write VNI=VALUE",
		{args: "--flannel-backend=vxlan=Prot=1"}:                                            `did you mean "Port"?`,
		{args: "--flannel-opt=ipv6-mask"}:                                                   "valid are ipv6-masq and external-ip",
		{args: "--flannel-opt=ipv6-masq=2"}:                                                 "neither true nor false",
		{args: "--config=gone"}:                                                             "--config: no file gone",
		{args: "--write-config-to="}:                                                        "needs a file",
		{env: "FLANNELD_MTU=big"}:                                                           "FLANNELD_MTU: ",
		{args: "--backend=vxlan --flannel-backend=host-gw"}:                                 `sets backend to "host-gw", but --backend sets it to "vxlan"`,
		{args: "--backend=wireguard"}:                                                       "needs clusterCIDRs (--cluster-cidr)",
		{args: "--backend=wireguard --cluster-cidr=junk"}:                                   "not a CIDR",
		{args: "--enable-ipv4=false --enable-ipv6=false"}:                                   "both false",
		{args: "--nodes-file=/n --kubeconfig=/k"}:                                           "both given",
		{args: "--nodes-file=/n --network-policy"}:                                          "reads the Kubernetes API",
		{args: "--multicast --nodes-file=/n"}:                                               "through the Kubernetes API",
		{args: "--multicast --backend=host-gw"}:                                             "is host-gw, which has no tunnel",
		{args: "--multicast --backend=wireguard --cluster-cidr=10.0.0.0/8"}:                 "nothing may leave in clear",
		{args: "--bgp-asn=1"}:                                                               "needs bgp.peers (--bgp-peer)",
		{args: "--bgp-peer=gateway=1"}:                                                      "needs bgp.asn (--bgp-asn)",
		{args: "--bgp-asn=1.10 --bgp-peer=gateway=1"}:                                       "with no dot",
		{args: "--bgp-asn=1 --bgp-peer=192.0.2.1"}:                                          "lacks the router's AS number",
		{args: "--bgp-asn=1 --bgp-peer=192.0.2.1=0"}:                                        "has the AS number 0",
		{args: "--bgp-asn=1 --bgp-peer=fe80::1=2"}:                                          "write gateway6",
		{args: "--bgp-asn=1 --bgp-peer=gateway=2 --bgp-community=70000:1"}:                  "is not a community",
		{args: "--bgp-asn=1 --bgp-peer=gateway=2 --bgp-hold-time=2"}:                        "at least 3s",
		{args: "--network-policy-audit"}:                                                    "needs networkPolicy (--network-policy)",
		{args: "--network-policy-routers=vpn"}:                                              "needs networkPolicy (--network-policy)",
		{args: "--network-policy --network-policy-routers=a/b"}:                             "not the name of a namespace",
		{args: "--mode=custom --flannel-cni-conf=/f"}:                                       "installs no conflist",
		{args: "--mtu=1500 --underlay-mtu=1400"}:                                            "larger than",
		{args: "--mtu=1200 --cluster-cidr=fd00::/56"}:                                       "at least 1280",
		{args: "--pod-cidr=10.1.0.0/24,10.2.0.0/24"}:                                        "more than one IPv4 range",
		{args: "--pod-cidr=10.1.0.0/24 --enable-ipv4=false"}:                                "is false",
		{args: "--pod-cidr=10.1.0.0/24", netConf: k3sNetConf}:                               "outside clusterCIDRs",
		{args: "--public-ip=10.42.0.9", netConf: k3sNetConf}:                                "inside the pod range 10.42.0.0/16",
		{args: "--flannel-conf=net-conf.json --net-config-path=other", netConf: k3sNetConf}: "contradicts",
		{args: "--nodes-file=/n --kube-subnet-mgr", netConf: k3sNetConf}:                    "contradicts --nodes-file",

		{netConf: `{"Network": "10.42.0.0/16"}`}:                                                     "flannel uses udp",
		{netConf: netConf(`"Type": "udp", "Port": 8285`)}:                                            "line 1: Backend.Type: the udp backend is not offered; use vxlan",
		{netConf: netConf(`"VNI": 1`)}:                                                               `"Type" is missing`,
		{netConf: netConf(`"Type": "vxlan", "type": "udp"`)}:                                         "repeated",
		{netConf: netConf(`"Type": "wireguard", "PSK": "secret"`)}:                                   "not a WireGuard key",
		{netConf: netConf(`"Type": "wireguard", "PSK": "` + psk + `"`), args: "--write-config-to=-"}: "--wireguard-psk-file",
		{netConf: `{"Network": "fd00::/56", "Backend": {"Type": "vxlan"}}`}:                          "not an IPv4 range",
		{netConf: `{"Network": "10.42.0.0/16", "EnableIPv6": true, "Backend": {"Type": "vxlan"}}`}:   "EnableIPv6: is true, and so needs IPv6Network",
		{netConf: `{"Backend": "vxlan"}`}:                                                            "where keys are expected",
		{netConf: stockNetConf[:40]}:                                                                 "not valid YAML or JSON",
		{netConf: header}:                                                                            "pass it with --config",

		{file: header, netConf: k3sNetConf}:                          "cannot be used with --config",
		{file: header, args: "--ip-masq"}:                            "set masquerade.ipv4 in config.yaml",
		{file: "# nothing\n"}:                                        "config.yaml: the file is empty",
		{file: "kind: DaemonConfiguration"}:                          `add "apiVersion: k3snet.io/v1alpha1"`,
		{file: strings.Replace(header, "v1alpha1", "v2", 1)}:         `line 1: apiVersion: "k3snet.io/v2" is not read`,
		{file: header + "vxlan:\n  prot: 1"}:                         `config.yaml: line 4: vxlan: unknown key "prot"; did you mean "port"?`,
		{file: header + "MTU: 1400"}:                                 `did you mean "mtu"?`,
		{file: header + "directRouting: true"}:                       `did you mean "directRouting" under "vxlan"?`,
		{file: header + "backend: wireguard\nclusterCIDR: []"}:       `did you mean "clusterCIDRs"?`,
		{file: header + "wireguard: {psk: secret}"}:                  "holds no secrets",
		{file: header + "mtu: 1400\nmtu: 1300"}:                      `line 4: key "mtu" is repeated; it is first on line 3`,
		{file: header + "backend:"}:                                  "line 3: backend: has no value",
		{file: "```yaml\n" + header}:                                 "line 1: not valid YAML or JSON: remove the Markdown fence",
		{file: header + "mtu:\u00a01400\nbridge: b"}:                 "line 3: not valid YAML or JSON: replace the no-break space",
		{file: header + "mtu: [1]"}:                                  "found a list where a single value is expected",
		{file: header + "clusterCIDRs:\n- 10.0.0.0/8\n- 10.0.0.1/8"}: "line 5: clusterCIDRs: \"10.0.0.1/8\" has host bits set",
		{file: header + "health: {bind: []}"}:                        "is empty",
		{file: header + "hostPortAddresses: []"}:                     "is empty",
		{file: header + "vxlan:\n\tport: 1"}:                         "line 4: not valid YAML or JSON",
		{file: header + "---\nmtu: 1400"}:                            "second document",
		{file: header + "bridge: !env BRIDGE"}:                       "tag",
	} {
		_, err := in.load()
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%+v:\n got %v\nwant one line with %q", in, err, want)
		} else if text := strings.ReplaceAll(err.Error(), "no secrets", ""); strings.Contains(text, "secret") || strings.Contains(text, psk) {
			t.Errorf("%+v: the message holds the secret: %v", in, err)
		}
	}
}

func TestAllFaultsAtOnce(t *testing.T) {
	_, err := input{args: "--nope --iface-can-reach=x --nodes-file=/n --kubeconfig=/k", env: "FLANNELD_V=x", file: header + "mtu: 1\nvxlan: {prot: 1}"}.load()
	if err == nil || strings.Count(err.Error(), "\n") != 5 {
		t.Errorf("want 6 lines, got:\n%v", err)
	}
}

func TestStockArgumentsReadTheDefaultPath(t *testing.T) {
	defer func(path string) { flannelNetConf = path }(flannelNetConf)
	flannelNetConf = writeFile(t, netConf(`"Type": "host-gw"`))
	for args, want := range map[string]Backend{"--kube-subnet-mgr": BackendHostGW, "--ip-masq": BackendVXLAN} {
		if got, err := Load([]string{args}, nil); err != nil || got.Config.Backend != want {
			t.Errorf("%s: got %s, %v", args, got.Config.Backend, err)
		}
	}
	flannelNetConf += ".gone"
	if got, err := Load([]string{"--kube-subnet-mgr"}, nil); err != nil || len(got.Warnings) != 1 {
		t.Errorf("with no file: got %q, %v", got.Warnings, err)
	}
}

func TestFromFlannel(t *testing.T) {
	got, err := FromFlannel([]string{"--kube-subnet-mgr", "--net-config-path=/elsewhere"}, []string{"NODE_NAME=n"}, []byte("\ufeff"+k3sNetConf))
	if diff := changes(flagDefaults(), got.Config); err != nil || diff != "clusterCIDRs=10.42.0.0/16 families.ipv6=false" {
		t.Errorf("got %s, %v", diff, err)
	}
}

func TestCommandFlags(t *testing.T) {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	force, output := set.Bool("force", false, ""), set.StringP("output", "o", "", "")
	for _, args := range []string{"--force -o json --mtu 1400", "-ojson --force --mtu=1400", "--mtu=1400 --output=json -force"} {
		*force, *output = false, ""
		got, err := Load(strings.Fields(args), nil, set)
		if err != nil || !*force || *output != "json" || got.Config.MTU != 1400 {
			t.Errorf("%s: %v, %v, %q", args, err, *force, *output)
		}
	}
}

func TestHelpAndVersionNeedNoValidSettings(t *testing.T) {
	if got, err := (input{args: "--mtu=1 -h"}).load(); err != nil || !got.Help {
		t.Errorf("-h: %v, %v", got.Help, err)
	}
	if got, err := (input{args: "-version --config=gone"}).load(); err != nil || !got.Version {
		t.Errorf("-version: %v, %v", got.Version, err)
	}
	if lines := strings.Count(Help(), "\n"); lines > 65 {
		t.Errorf("help has %d lines", lines)
	}
}

func TestValidate(t *testing.T) {
	if err := Default().Validate(); err != nil {
		t.Error(err)
	}
	for want, edit := range map[string]func(*Config){
		"vxlan.port":        func(c *Config) { c.VXLAN.Port = 0 },
		`write "VXLAN" as`:  func(c *Config) { c.Backend = "VXLAN" },
		"clusterCIDRs":      func(c *Config) { c.ClusterCIDRs = []netip.Prefix{{}} },
		"an inline PSK are": func(c *Config) { c.WireGuard.PSK, c.WireGuard.PSKFile = psk, "/p" },
	} {
		c := Default()
		edit(&c)
		if err := c.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
