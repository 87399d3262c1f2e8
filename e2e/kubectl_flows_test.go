package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func (s *traceScene) follow(args ...string) *lab.Process {
	return s.API.Start(lab.Cmd{Args: append([]string{lab.Binary(s.T, "kubectl-k3snet"), "flows", "--follow"}, args...), Env: s.AdminEnv()})
}

// stopFollowing also waits for the nodes' share to end. No other test runs such a feed from an image.
func (s *traceScene) stopFollowing(p *lab.Process) {
	feeds := func() (count int) {
		files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, file := range files {
			if line, _ := os.ReadFile(file); string(line) == "k3snet-daemon\x00flows-feed\x00" {
				count++
			}
		}
		return count
	}
	if count := feeds(); count < len(s.Nodes) {
		s.T.Errorf("%d feeds run", count)
	}
	s.Must(p.Stop())
	s.Eventually("no feed runs", func() error { return matching("^0$", fmt.Sprint(feeds())) })
}

func (s *traceScene) sendDatagram(port int) {
	conn, err := s.client.Dial("udp", s.at(s.server.Host, port))
	s.Must(err)
	defer conn.Close()
	_, err = conn.Write([]byte(lab.Marker))
	s.Must(err)
}

func checkPluginFlows(t *testing.T, s *traceScene) {
	s.Outside.Serve(7100)
	s.server.Serve(7100)
	for range 3 {
		for _, to := range []netip.Addr{s.Outside.IP(lab.V4), s.server.IP(lab.V4)} {
			_, err := s.client.Connect(to, 7100)
			s.Must(err)
		}
	}
	_, err := s.client.Connect(s.service.IP(lab.V4), lab.Port)
	s.Must(err)
	out, err := s.Plugin("flows")
	s.Must(err)
	wantPrinted(t, out.Stdout, `FROM +TO +PORT +SERVICE +CONNECTIONS +UNANSWERED`, `default/web +198\.51\.100\.2 +7100/tcp +- +3 +0\n`,
		`default/web +default/db +7100/tcp +- +3 +0\n`, `default/web +default/db +7000/tcp +default/db:7000 `)
	if strings.Count(out.Stdout, "7100/tcp") != 2 {
		t.Errorf("both nodes' entries of a connection are shown:\n%s", out.Stdout)
	}

	out, err = s.Plugin("flows", "db", "-o", "json")
	s.Must(err)
	var page struct {
		Flows []struct{ From, To struct{ Name string } }
	}
	s.Must(json.Unmarshal([]byte(out.Stdout), &page))
	for _, f := range page.Flows {
		if f.From.Name != "db" && f.To.Name != "db" {
			t.Errorf("a flow of other pods: %+v", f)
		}
	}
	wantPrinted(t, out.Stdout, `"port": "7100/tcp",\s+"connections": 3`)

	follower := s.follow("-A")
	s.Eventually("the first page", func() error { return matching("7100/tcp", follower.Log()) })
	s.sendDatagram(7101)
	s.Eventually("the new flow", func() error { return matching(`default/web +default/db +7101/udp +- +1 `, follower.Log()) })
	s.stopFollowing(follower)
}

// checkPluginDrops needs a policy that has dropped the client's TCP.
func checkPluginDrops(_ *testing.T, s *traceScene) {
	s.Eventually("the drop", func() error {
		out, _ := s.Plugin("flows", "web", "--drops")
		return matching(`n2 +default/web +default/db +7000/tcp +\d+ +ingress: .*default/db`, out.Stdout)
	})
	follower := s.follow("--drops", "-o", "json")
	s.Eventually("the first page", func() error { return matching(`"7000/tcp"`, follower.Log()) })
	s.sendDatagram(99)
	s.Eventually("the new drop, alone", func() error {
		return matching(`"drops":\[\{"node":"n2"[^\[]*"port":"99/udp","packets":1,`, follower.Log())
	})
	s.stopFollowing(follower)
}

func TestFlowsOfANodeAreBounded(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	n, gateway := l.Nodes[0], l.Nodes[0].Gateway(lab.V4)
	pod := n.Pod()
	pod.WaitReach(gateway)
	pod.Must(func() error {
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for port := uint16(10_000); port < 16_000 && err == nil; port++ {
			_, err = conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(gateway, port))
		}
		return err
	})
	out, err := n.Exec(lab.Cmd{Args: []string{lab.Binary(t, "k3snet-daemon"), "flows-feed"}, Stdin: "{}"})
	l.Must(err)
	var batch struct {
		Flows   []struct{ Client netip.Addr }
		Omitted int
	}
	l.Must(json.Unmarshal([]byte(out.Stdout), &batch))
	if len(batch.Flows) != 5000 || batch.Omitted == 0 || !slices.Contains(batch.Flows, struct{ Client netip.Addr }{pod.IP(lab.V4)}) {
		t.Errorf("%d flows, and %d omitted", len(batch.Flows), batch.Omitted)
	}
}
