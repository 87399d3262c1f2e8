package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// Servers hear from friends alone, of any namespace, and call nobody.
const friendsOnly = `{podSelector: {matchLabels: {role: server}}, policyTypes: [Ingress, Egress],
  ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {role: friend}}}]}]}`

// policyState matches the lines of a snapshot that are there for policy.
const policyState = `k3snet-policy|^file /run/k3snet/\S*policy`

func TestPolicyEnforcement(t *testing.T) {
	t.Parallel()
	s := newPolicyScene(t)
	step := func(name string, fast bool, f func(*testing.T, *policyScene)) {
		s.run(t, name, func(t *testing.T, s *policyScene) {
			s.start(caseVXLAN, fast)
			f(t, s)
		})
	}
	s.run(t, "no policy costs nothing", checkNoPolicyCostsNothing)
	for _, fast := range []bool{false, true} {
		path := map[bool]string{true: " on the fast path"}[fast]
		step("a new pod is never open"+path, fast, checkNewPodIsNeverOpen)
		step("losers are cut"+path, fast, checkLosersAreCut)
		step("no pod sends as another"+path, fast, checkNoPodSendsAsAnother)
	}
	step("the first connection succeeds", false, checkFirstConnection)
	step("all of an allowed connection passes", false, checkWholeConnection)
	step("pods start with the daemon down", false, checkPodsStartWithoutDaemon)
	step("damage is repaired", false, checkPolicyIsRepaired)
	step("audit mode drops nothing", false, checkAuditDropsNothing)
	step("the CRD comes and goes", false, checkCRDComesAndGoes)
	step("restarts and outages change no verdict", false, checkVerdictsOutlast)
	step("the manual's way", false, checkTheManualsWay)
	step("faults are told", false, checkPolicyFaultsAreTold)
	step("nothing is left", false, checkPolicyLeavesNothing)
	step("flannel's pods", false, checkFlannelsPodsAreJudged)
}

// cast starts a server, a friend and a stranger on each node.
func (s *policyScene) cast() {
	for _, n := range s.Nodes {
		s.launch(s.withHostPort(s.schedule(n, withRole(shop, "server"))))
		s.pod(n, office, "friend")
		s.pod(n, park, "stranger")
	}
}

// guard is cast under friendsOnly.
func (s *policyScene) guard() []trial {
	s.T.Helper()
	s.cast()
	s.policy(shop, "friends", friendsOnly)
	return s.agree()
}

func (s *policyScene) waitNoTables() {
	s.T.Helper()
	for _, n := range s.Nodes {
		s.Eventually(n.Name+" has no table for policy", func() error { return n.Kernel().Matching(policyState).Equal(nil) })
	}
}

var podWatches = regexp.MustCompile(`(?m)^apiserver_longrunning_requests\{.*resource="pods".*verb="WATCH".*\} (\d+)$`)

func checkNoPolicyCostsNothing(t *testing.T, s *policyScene) {
	watches := func() (count int) {
		var metrics string
		s.API.Request("GET", "/metrics", nil, &metrics)
		for _, match := range podWatches.FindAllStringSubmatch(metrics, -1) {
			n, _ := strconv.Atoi(match[1])
			count += n
		}
		return count
	}
	own := watches()
	onlyOwn := func() error {
		if now := watches(); now != own {
			return fmt.Errorf("the API server serves %d watches of Pods, and did %d with no daemon", now, own)
		}
		return nil
	}
	s.start(caseVXLAN, false)
	s.cast()
	s.agree()
	s.Must(errors.Join(onlyOwn(), s.n1.Kernel().Matching(policyState).Equal(nil)))

	s.policy(shop, "friends", friendsOnly)
	s.agree()
	if tables := s.n1.Kernel().Matching(`^nft table (inet|bridge) k3snet-policy$`); len(tables) != 2 || onlyOwn() == nil {
		t.Errorf("under a policy there are the tables %q and %d watches", tables, watches())
	}
	if c := waitCondition(s.n1, "NetworkPolicy"); !c.OK {
		t.Errorf("%+v", c)
	}

	s.dropPolicies()
	s.agree()
	s.waitNoTables()
	s.Eventually("Pods are no longer watched", onlyOwn)
}

// The server may call nobody, so all that it sends here passes as a part of the friend's connection.
func checkWholeConnection(t *testing.T, s *policyScene) {
	s.guard()
	server := s.pods[0]
	for _, f := range s.Families() {
		for _, friend := range []*lab.APIPod{s.pods[1], s.pods[4]} {
			s.Must(errors.Join(friend.Bulk(server.IP(f), 1<<20), friend.Datagram(server.IP(f), 5000)))
			for _, call := range []func(netip.Addr, int) (lab.Reply, error){friend.TCP, friend.UDP} {
				if _, err := call(server.IP(f), 1); !errors.Is(err, syscall.ECONNREFUSED) {
					t.Errorf("%s at a closed port: %v", friend.Name, err)
				}
			}
		}
		capture := server.Capture("eth0")
		_ = s.pods[2].Datagram(server.IP(f), 5000)
		if got := capture.Stop().Containing(lab.Marker); len(got) > 0 {
			t.Errorf("%d of a stranger's fragments arrived", len(got))
		}
	}
}

func checkPolicyIsRepaired(_ *testing.T, s *policyScene) {
	s.guard()
	shape := func() lab.Snapshot { return s.n1.Kernel().Matching(`^nft table \S+ k3snet-policy chain`) }
	before, services := shape(), s.n1.Run("nft", "list", "table", "inet", "services")
	for _, d := range append(policyDamage, damage{"rule set flushed", "nft -f - <<'END'\nflush ruleset\n" + services + "END"}) {
		s.T.Logf("%s", d.name)
		s.n1.Sh("%s", d.script)
		s.agree()
		s.Eventually("the chains are back", func() error { return shape().Equal(before) })
	}
}

var policyDamage = []damage{
	{"policy's table deleted", "nft delete table inet k3snet-policy"},
	{"policy's table flushed", "nft flush table inet k3snet-policy"},
	{"policy's table dormant", "nft add table inet k3snet-policy '{ flags dormant; }'"},
	{"policy's bridge table deleted", "nft delete table bridge k3snet-policy"},
	{"policy's maps flushed", `for family in inet bridge; do
		nft list table $family k3snet-policy | awk -v f=$family '$1 == "map" || $1 == "set" { print "flush", $1, f, "k3snet-policy", $2 }'
		done | nft -f -`},
}

func checkAuditDropsNothing(t *testing.T, s *policyScene) {
	trials := s.guard()
	s.start(caseVXLAN, false, "--network-policy-audit")
	policies := s.world.Policies
	s.world.Policies = nil
	defer func() { s.world.Policies = policies }()
	s.agree()
	if len(s.n1.Kernel().Matching(policyState)) == 0 || !slices.ContainsFunc(trials, func(k trial) bool { return !k.allowed() }) {
		t.Error("there was nothing to audit")
	}
	// A pod that no daemon has judged is open too.
	s.n1.KillDaemon()
	s.pod(s.n1, shop, "server")
	s.agree()
	s.forgeries(s.pods[2], s.pods[1]).wantAll()
}

func checkCRDComesAndGoes(t *testing.T, s *policyScene) {
	s.guard()
	s.API.InstallPolicyCRD()
	s.clusterPolicy("quarantine", `{tier: Admin, subject: {namespaces: {}},
  ingress: [{action: Deny, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: office}}}]}]}`)
	s.agree()

	t.Log("a pod whose address the other node has not heard of does not slip past a Deny")
	unheard, open := s.schedule(s.n2, withRole(office, "friend")), s.pods[2]
	s.Must(unheard.Add())
	for _, f := range s.Families() {
		s.Must(unheard.Unreachable(open.IP(f)))
	}
	s.remove(unheard)

	t.Log("a rule that is not understood opens nothing, and is reported")
	s.clusterPolicy("by-name", `{tier: Admin, subject: {namespaces: {}},
  egress: [{action: Accept, to: [{domainNames: [example.com]}]}, {action: Deny, to: [{networks: [198.51.100.0/24]}]}]}`)
	s.agree()
	s.Eventually("the condition and an Event name the policy", func() error {
		names := func(e corev1.Event) bool { return strings.Contains(e.Message, "by-name") }
		c := waitCondition(s.n1, "NetworkPolicy")
		if c.OK || !strings.Contains(c.Message, "by-name") || !slices.ContainsFunc(s.API.Events(), names) {
			return fmt.Errorf("the condition is %+v, and there are %d Events", c, len(s.API.Events()))
		}
		return nil
	})

	s.API.RemovePolicyCRD()
	s.world.ClusterPolicies = nil
	s.agree()
	// NetworkPolicy goes on without it.
	s.setRole(s.pods[2], "friend")
	s.agree()
	s.Eventually("the condition is in order", func() error {
		if c := waitCondition(s.n1, "NetworkPolicy"); !c.OK {
			return errors.New(c.Message)
		}
		return nil
	})
}

func checkVerdictsOutlast(_ *testing.T, s *policyScene) {
	trials := s.guard()
	pinger := s.pods[4].StartPinger(s.pods[0].IP(lab.V4))
	floods := []*flood{
		startFlood(s.pods[2].Host, s.pods[0].Addrs, lab.PingInterval), startFlood(s.pods[5].Host, s.pods[0].Addrs, lab.PingInterval),
	}
	heard := listenForFloods(s.pods[0].Host)
	restart := func() {
		for _, n := range s.Nodes {
			n.KillDaemon()
			n.LaunchDaemon()
		}
	}

	s.n1.StopDaemon()
	s.n2.KillDaemon()
	s.holds("with no daemon", trials)
	restart()
	s.holds("while the daemons start", trials)
	s.StartDaemons()
	s.holds("after a restart", trials)
	s.API.StopServer()
	s.holds("with no API server", trials)
	restart()
	s.Eventually("the daemon is up", func() error { _, err := s.n1.Status(); return err })
	s.holds("after a restart with no API server", trials)
	s.API.StartServer()
	s.holds("with the API server back", trials)
	s.setRole(s.pods[1], "stranger")
	s.agree()

	pinger.WantNoLoss()
	for _, f := range floods {
		f.stop()
	}
	s.Must(heard.nothing())
}

func checkPolicyLeavesNothing(t *testing.T, s *policyScene) {
	s.guard()
	policies := s.world.Policies
	defer func() { s.world.Policies = policies }()
	s.world.Policies = nil
	for _, n := range s.Nodes {
		n.RestartDaemon(caseVXLAN.args(lab.Dual)...)
	}
	s.agree()
	for _, n := range s.Nodes {
		s.Eventually("turning it off leaves nothing", func() error { return n.Snapshot().Matching(policyState).Equal(nil) })
	}
	s.pod(s.n1, shop, "server")
	s.agree()
	s.forgeries(s.pods[2], s.pods[1]).wantAll()

	t.Log("it is turned on over running pods")
	s.world.Policies = policies
	s.start(caseVXLAN, false)
	s.agree()
	s.forgeries(s.pods[2], s.pods[1]).wantNone()

	s.n1.KillDaemon()
	_, err := s.n1.Command("uninstall", "--force", s.SourceFlag())
	s.Must(err)
	wantNone(s.n1, "some of k3snet's state", policyState+"|^file /run/k3snet/")
	s.n1.InstallPlugin(lab.Binary(t, "k3snet"))
	s.n1.StartDaemon()
}

func checkFlannelsPodsAreJudged(_ *testing.T, s *policyScene) {
	n := s.n1
	n.KillDaemon()
	_, err := n.Command("uninstall", "--force", s.SourceFlag())
	s.Must(err)
	flanneld := n.StartFlannel(lab.Flannel{StandIn: true})
	s.cast()
	// As under KubeVirt, the veth of these shows no address.
	for _, p := range []*lab.APIPod{s.pods[0], s.pod(n, park, "machine")} {
		p.Sh(`ip addr flush dev eth0; ip link add br0 type bridge; ip link set eth0 master br0; ip link set br0 up
			ip addr add %s/24 dev br0; ip addr add %s/64 dev br0 nodad; ip route replace default via %s dev br0; ip route replace default via %s dev br0`,
			p.IP(lab.V4), p.IP(lab.V6), n.Gateway(lab.V4), n.Gateway(lab.V6))
	}
	s.policy(shop, "friends", friendsOnly)
	s.Must(flanneld.Stop())
	n.InstallPlugin(lab.Binary(s.T, "k3snet"))
	n.StartDaemon()
	ask(n, "true", "true/done")
	s.agree()
	s.forgeries(s.pods[2], s.pods[1]).wantNone()

	s.setRole(s.pods[2], "friend")
	s.pod(n, shop, "server")
	s.agree()
}

// Beside kube-router a connection needs the consent of both, and kube-router refuses where k3snet is silent.
func TestPolicyBesideKubeRouter(t *testing.T) {
	t.Parallel()
	lab.Peer(t, "kube-router")
	s := newPolicyScene(t)
	s.API.InstallPolicyCRD()
	s.n1.StartKubeRouter()
	s.start(caseVXLAN, false)
	server, friend, stranger := s.pod(s.n1, shop, "server"), s.pod(s.n2, office, "friend"), s.pod(s.n1, park, "stranger")
	want := func(from *lab.APIPod, allowed bool) {
		t.Helper()
		s.Eventually(fmt.Sprintf("%s gets through: %t", from.Name, allowed), func() error {
			if _, err := from.TCP(server.IP(lab.V4), lab.Port); (err == nil) != allowed {
				return fmt.Errorf("the result is %w", err)
			}
			return nil
		})
	}
	s.policy(shop, "friends", friendsOnly)
	s.Eventually("kube-router guards the server", func() error {
		_, err := s.n1.Try("sh", "-c", "iptables-save | grep -q KUBE-POD-FW")
		return err
	})
	want(stranger, false)
	want(friend, true)
	s.setRole(stranger, "friend")
	want(stranger, true)
	// Only k3snet knows this kind.
	s.clusterPolicy("quarantine", `{tier: Admin, subject: {namespaces: {}},
  ingress: [{action: Deny, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: park}}}]}]}`)
	want(stranger, false)
	want(friend, true)
	s.n1.Run("nft", "list", "ruleset")
	if r, _ := s.n1.Command("doctor"); !strings.Contains(r.Stdout, "a second policy engine") {
		t.Errorf("doctor does not mention the second engine:\n%s", r.Stdout)
	}
}
