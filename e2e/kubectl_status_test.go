package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// waitPlugin runs the plugin until it exits with a code, and prints something for each pattern.
func waitPlugin(c *lab.Cluster, code int, command string, patterns ...string) (out lab.Result) {
	c.T.Helper()
	c.Within(2*lab.Patience, "kubectl k3snet "+command+" says what is so", func() error {
		out, _ = c.Plugin(strings.Fields(command)...)
		for _, pattern := range append(patterns, "") {
			if out.Code != code || !regexp.MustCompile(pattern).MatchString(out.Stdout+out.Stderr) {
				return fmt.Errorf("want %q and code %d; got code %d and:\n%s%s", pattern, code, out.Code, out.Stdout, out.Stderr)
			}
		}
		return nil
	})
	c.T.Logf("kubectl k3snet %s\n%s%s", command, out.Stderr, out.Stdout)
	return out
}

func checkPluginOnAHealthyCluster(t *testing.T, c *lab.Cluster) {
	c.ServeDNS(c.AddPod(c.Nodes[2], "dns"))
	_, err := c.Plugin("status", "--wait")
	c.Must(err)
	waitPlugin(c, 0, "status", `n1 +ok +2/2 +vxlan +\d`, `n3 +ok +2/2 +vxlan +[1-9]`, `No problems\. 3 of 3 nodes are ok\.`)
	waitPlugin(c, 0, "doctor", `^No problems found\. Nodes examined: 3\.\n$`)

	var report struct {
		OK    bool
		Nodes []struct{ Name, State string }
	}
	out := waitPlugin(c, 0, "status n2 -o json -n kube-system")
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil || fmt.Sprint(report) != "{true [{n2 ok}]}" {
		t.Errorf("got %+v, %v", report, err)
	}
	waitPlugin(c, 2, "status n7", `no such node: "n7"`)
	waitPlugin(c, 2, "stats", "did you mean status")
	waitPlugin(c, 1, "status --context=none", `context "none" does not exist`)

	for _, name := range []string{"kubectl-k3snet", "kubectl_complete-k3snet"} {
		c.Must(os.Symlink(lab.Binary(t, "kubectl-k3snet"), filepath.Join(c.Dir, name)))
	}
	for want, args := range map[string][]string{
		`No problems\. 1 of 1`: {"kubectl", "k3snet", "status", "n1"},
		`^n2\nn3\n:4\n$`:       {"kubectl", "__complete", "k3snet", "doctor", "n1", ""},
	} {
		out, err = c.API.Exec(lab.Cmd{Args: args, Env: append(c.AdminEnv(), "PATH="+c.Dir)})
		c.Must(err)
		wantPrinted(t, out.Stdout, want)
	}

	c.Kubectl("create", "clusterrole", "looker", "--verb=list", "--resource=nodes,pods")
	c.Kubectl("create", "clusterrolebinding", "looker", "--clusterrole=looker", "--user=nobody")
	waitPlugin(c, 1, "status --wait --as=nobody", `n1, n2, n3: you may not exec in k3snet's pods; the pod is ready\n  fix: .* pods/exec`)
}

func checkPluginOnFaults(_ *testing.T, c *lab.Cluster) {
	n1, n2, n3 := c.Nodes[0], c.Nodes[1], c.Nodes[2]
	n2.NFT("table inet wall { chain in { type filter hook input priority 0; udp dport 8472 drop; }; }")
	waitPlugin(c, 1, "status", `n1 +ok +1/2`, `n2 +faulty +0/2`, `\n\nn2 is unreachable from 2 of 2 peers: .* 8472 .*\n  fix: .*\n2 of 3 nodes are ok`)
	waitPlugin(c, 1, "status --wait --timeout=1s", `Waiting: n2 is unreachable`)
	waitPlugin(c, 1, "doctor", `^FAILED foreign-firewall on n2\n  cause: .*table inet wall`, `effect: tunnel-port on n2, n1, n3`, `Problems found: 1\.`)
	n2.Sh("nft delete table inet wall")

	c.StopProxy(n1)
	gateway := strings.Fields(n3.Sh("ip route show default"))[2]
	n3.Sh("ip route add 192.168.79.0/24 via %s; ip route del default", gateway)
	waitPlugin(c, 1, "doctor", `FAILED kube-proxy on n1\n  cause: +kube-proxy has stopped`, `FAILED pod-egress on n3\n  cause: .*no default route`)
	n3.Sh("ip route add default via %s; ip route del 192.168.79.0/24", gateway)
	c.StartProxy(n1)
	_, err := c.Plugin("status", "--wait")
	c.Must(err)
}

// checkPluginBundle installs k3snet anew, with every kind of secret, and leaves it broken.
func checkPluginBundle(t *testing.T, c *lab.Cluster) {
	psk, password := strings.Repeat("Q", 42)+"E=", "bgp-word-4711"
	c.Kubectl("-n", "kube-system", "create", "secret", "generic", "keys", "--from-literal=psk="+psk, "--from-literal=password="+password)
	c.Kubectl("annotate", "node", "n1", "example.com/token="+password)
	c.Kubectl("-n", "kube-system", "delete", "daemonset", "k3snet", "--cascade=foreground")
	c.Apply(c.Manifest("config.backend=wireguard,config.clusterCIDRs={10.42.0.0/16},wireguard.pskSecret=keys",
		"config.bgp.asn=64512,config.bgp.peers={gateway=64513},bgp.passwordSecret=keys"))
	waitPlugin(c, 1, "status", `n1 +\S+ +2/2 +wireguard`, `n2 +\S+ +2/2 +wireguard`, `n1, n2, n3: BGP: `)

	// Only a pod that starts anew reads the wrong file.
	c.Kubectl("-n", "kube-system", "patch", "configmap", "k3snet", "--patch",
		`{"data": {"config.yaml": "{apiVersion: k3snet.io/v1alpha1, kind: DaemonConfiguration, fastpth: true}"}}`)
	c.Kubectl("-n", "kube-system", "delete", "pod", "-l", "app.kubernetes.io/name=k3snet", "--field-selector=spec.nodeName=n3")
	waitPlugin(c, 1, "status", `n3 +stopped`, `n3: k3snet's pod is not running: Init:\w+: .*fastpth`)

	c.Eventually("there is an Event", func() error {
		if !strings.Contains(c.Kubectl("get", "events"), "K3snet") {
			return errors.New("there is none")
		}
		return nil
	})
	file := filepath.Join(c.Dir, "bundle.tar.gz")
	out, err := c.Plugin("bundle", "--file", file)
	c.Must(err)
	t.Log(out.Stdout)
	wantPrinted(t, out.Stdout, `missing: nodes/n3: .*Init:`, `Wrote .*bundle.tar.gz\. Nodes: 3`)
	waitPlugin(c, 2, "bundle n1 --file "+file, "exists")
	files := unpack(c, file)
	for name, pattern := range map[string]string{
		"status.txt": `n3 +stopped`, "doctor.txt": `FAILED daemon on n3`, "events.json": `"Reason": "K3snet`,
		"nodes/n1/status.json": `"backend": "wireguard"`, "nodes/n1/doctor.json": `"kube-proxy"`, "nodes/n1/node.json": `k3snet.io/node`,
		"nodes/n1/k3snet.log": `msg=starting`, "nodes/n1/settings.yaml": `pskFile: `, "nodes/n1/conflists.txt": `conflist \[k3snet`,
		"nodes/n1/links.txt": `eth0 .*mtu 1500.*\n +192\.168\.77\.11/24`, "nodes/n1/routes.txt": `0\.0\.0\.0/0 via 192\.168\.77\.1 dev eth0`,
		"nodes/n1/neighbours.txt": `192\.168\.77\.12 dev eth0 mac`, "nodes/n1/sysctls.txt": `conf/all/forwarding = 1`,
		"nodes/n1/iptables.txt": `-t nat -A KUBE-SERVICES .*10\.43\.0\.1`, "nodes/n1/nftables.txt": `(?s)table inet k3snet chain .*\[masq`,
	} {
		if !regexp.MustCompile(pattern).MatchString(files[name]) {
			t.Errorf("%s lacks %q: %.1500s", name, pattern, files[name])
		}
	}
	wantPrinted(t, files["nodes/n3/install.log"]+files["nodes/n3/install.previous.log"], "fastpth")
	key := strings.TrimSpace(c.Nodes[0].ReadFile("/var/lib/k3snet/wireguard.key"))
	const anyToken = `eyJ[\w-]+\.eyJ`
	secret := regexp.MustCompile(strings.Join([]string{regexp.QuoteMeta(key), psk, password, anyToken}, "|"))
	for name, text := range files {
		if found := secret.FindString(text); found != "" {
			t.Errorf("%s holds the secret %s", name, found)
		}
	}
}

// unpack returns a bundle's files.
func unpack(c *lab.Cluster, path string) map[string]string {
	data, err := os.ReadFile(path)
	c.Must(err)
	plain, err := gzip.NewReader(bytes.NewReader(data))
	c.Must(err)
	files := map[string]string{}
	for archive := tar.NewReader(plain); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		c.Must(err)
		text, err := io.ReadAll(archive)
		c.Must(err)
		files[strings.TrimPrefix(header.Name, "k3snet-bundle/")] = string(text)
	}
}
