// Command demo starts three nodes on this machine, with no Kubernetes, and
// shows their pods' traffic. "make demo" runs it.
package main

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"text/tabwriter"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const hostPort = 8080

func main() {
	keep := flag.Bool("keep", false, "open a shell before cleaning up")
	flag.Parse()
	lab.Main(func() int {
		code := lab.Run("demo", func(t lab.T) {
			l, hosts := show(t)
			if *keep {
				lookAround(l, hosts)
			}
		})
		if code == 0 && *keep {
			fmt.Println("All of it is gone again.")
		} else if code == 0 {
			fmt.Println("All of it is gone again. To keep it up and look around: make demo KEEP=1")
		}
		return code
	})
}

func show(t lab.T) (*lab.Lab, []*lab.Host) {
	l := lab.New(t, lab.Options{Nodes: 3, Stack: lab.Dual, Args: []string{"--flannel-opt=ipv6-masq"}})
	n1, n2, n3 := l.Nodes[0], l.Nodes[1], l.Nodes[2]
	web := n1.NewPod("web")
	web.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": hostPort, "containerPort": lab.Port, "protocol": "tcp"}}
	l.Must(web.Add())
	cache, api, db := n1.AddPod("cache"), n2.AddPod("api"), n3.AddPod("db")

	fmt.Printf("Three nodes from a nodes file, joined by VXLAN. web has host port %d.\n\n", hostPort)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	row := func(cells ...string) { _, _ = fmt.Fprintln(table, "  "+strings.Join(cells, "\t")) }
	row("NODE", "ADDRESS", "POD RANGES", "PODS")
	hosts := []*lab.Host{l.Outside}
	for _, n := range l.Nodes {
		hosts = append(hosts, n.Host)
		var names []string
		for _, p := range n.Pods() {
			names, hosts = append(names, p.Name), append(hosts, p.Host)
		}
		row(n.Name, n.IP(lab.V4).String(), fmt.Sprint(n.PodCIDR(lab.V4), " ", n.PodCIDR(lab.V6)), strings.Join(names, " "))
	}
	l.Must(table.Flush())

	fmt.Println()
	row("CONNECTION", "DIALLED", "ANSWERED", "WHICH SAW")
	for _, c := range []struct {
		what     string
		from     *lab.Host
		to       netip.Addr
		port     int
		answerer *lab.Host
	}{
		{"web to a pod on its node", web.Host, cache.IP(lab.V4), lab.Port, cache.Host},
		{"web to a pod on n2", web.Host, api.IP(lab.V4), lab.Port, api.Host},
		{"api to a pod on n3", api.Host, db.IP(lab.V4), lab.Port, db.Host},
		{"db to a pod on n1, IPv6", db.Host, web.IP(lab.V6), lab.Port, web.Host},
		{"node n2 to a pod on n3", n2.Host, db.IP(lab.V4), lab.Port, db.Host},
		{"web to itself, by host port", web.Host, n1.IP(lab.V4), hostPort, web.Host},
		{"outside to the host port", l.Outside, n1.IP(lab.V4), hostPort, web.Host},
		{"web to the outside", web.Host, l.Outside.IP(lab.V4), lab.Port, l.Outside},
		{"db to the outside, IPv6", db.Host, l.Outside.IP(lab.V6), lab.Port, l.Outside},
	} {
		reply, err := c.from.TCP(c.to, c.port)
		l.Must(err)
		if reply.Server != c.answerer.Name {
			t.Fatalf("%s: %s answered", c.what, reply.Server)
		}
		row(c.what, netip.AddrPortFrom(c.to, uint16(c.port)).String(), reply.Server, reply.Source.String())
	}
	l.Must(table.Flush())
	fmt.Println("\nPods see each other's own addresses. The outside sees the node's.")
	return l, hosts
}

// lookAround runs a shell in which "on HOST COMMAND" enters a host.
func lookAround(l *lab.Lab, hosts []*lab.Host) {
	script, names := "#!/bin/sh\ncase $1 in\n", ""
	for _, h := range hosts {
		script += h.Name + ") enter='"
		for kind, option := range map[string]string{"net": "net", "mnt": "mount", "uts": "uts"} {
			if path := h.NamespacePath(kind); path != "" {
				script += " --" + option + "=" + path
			}
		}
		script += "';;\n"
		names += " " + h.Name
	}
	script += "*) echo 'usage: on HOST [COMMAND]; the hosts are" + names + "' >&2; exit 2;;\nesac\nshift\nexec nsenter $enter \"$@\"\n"
	l.Must(os.WriteFile(filepath.Join(l.Dir, "on"), []byte(script), 0o755))
	fmt.Printf(`
The cluster stays up until you leave this shell. Hosts:%s. Try:
  on n1 ip route
  on n1 k3snet-daemon status
  on web ping 10.42.3.2
  cat %s

`, names, l.NodesFile())
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT) // Ctrl-C is for the shell
	shell := exec.Command("bash", "--norc", "-i")
	shell.Env = append(os.Environ(), "PS1=demo# ", "HISTFILE=",
		"PATH="+l.Dir+":"+filepath.Dir(lab.Binary(l.T, "k3snet-daemon"))+":"+os.Getenv("PATH"))
	shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
	l.Must(shell.Start())
	_ = shell.Wait() // the code is that of the user's last command
}
