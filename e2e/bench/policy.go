package main

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A policySize is a cluster, and the targets in it. kube-router sits out where it has no rounds.
type policySize struct {
	pods, policies, local int
	theirRounds           int
	speed, cpu, rss       float64
}

// An enforcer is a node with pods of the first apps, and a stranger to them all.
type enforcer struct {
	contender
	*workload
	engine   *lab.Process
	pods     []*lab.APIPod
	stranger *lab.APIPod
}

func benchPolicy(b *bench) {
	b.peer = "kube-router"
	_, err := os.Stat(filepath.Join(os.Getenv("K3SNET_PEER_BIN"), b.peer))
	haveTheirs := err == nil
	l := lab.New(b, lab.Options{API: true, NoDaemon: true})
	w := newWorkload(b, l.API)
	l.API.Request("POST", lab.Policies(namespaceOf(1)), fmt.Sprintf(`{"metadata": {"name": "client"}, "spec": {"podSelector": %s,
		"policyTypes": ["Egress"], "egress": [{%s, "to": [{"namespaceSelector": {}, "podSelector": %s}]}]}}`,
		appSelector(1), ports, appSelector(0)), nil)
	for _, s := range []policySize{
		{50, 10, 10, b.size(10, 2), 3, 1.0 / 20, 0},
		{b.size(5000, 120), b.size(1000, 20), b.size(50, 10), 2, 100, 1.0 / 1000, 1.0 / 8},
		{b.size(50000, 300), b.size(1000, 20), b.size(50, 10), 0, 0, 0, 0},
	} {
		if !haveTheirs {
			s.theirRounds = 0
		}
		w.race(s)
	}
	b.note("Each policy selects one app, and admits another and a tenth of %d namespaces. A stored Pod has %d bytes.",
		namespaces, w.model.Size())
	b.note("kube-router runs as a firewall only, beside a k3snet whose memory and CPU are not counted. The limit is k3snet with no engine.")
	b.note("Enforcement is timed from before the API request; rounds open and close in turn. A remote pod comes, changes its app and goes.")
	b.note("Connections are between two pods on one node, with policies on both ends.")
	if !haveTheirs {
		b.note("$K3SNET_PEER_BIN holds no kube-router.")
	}
}

func (w *workload) race(s policySize) {
	w.addApps(s.policies)
	own, bare := w.addEnforcer(ours, s.local), w.addEnforcer(limit, s.local)
	all := []*enforcer{own, bare}
	if s.theirRounds > 0 {
		all = append(all, w.addEnforcer(theirs, s.local))
	}
	w.fillTo(s.pods)
	row := func(name, unit string, sc scale, target float64) *row {
		return w.row(fmt.Sprintf("%d pods, %d policies: %s", s.pods, s.policies, name), unit, sc, target)
	}
	start, speed := row("start to enforcement", "ms", faster, 0), row("policy to enforcement", "ms", faster, s.speed)
	cpu, rss := row("CPU for a remote pod's change", "ms", share, s.cpu), row("RSS", "MiB", share, s.rss)

	// They take turns, since kube-router would keep a core busy for each change that is made for another.
	for _, e := range all {
		e.progress("%d pods: starting on %s", s.pods, e.Node.Name)
		e.start(start)
		if rounds := map[column]int{ours: w.size(16, 2), theirs: s.theirRounds}[e.column]; rounds > 0 {
			e.changePolicies(speed, rounds)
			e.changeRemotePods(cpu, max(1, rounds/3))
		}
		rss.add(e.column, w.rss(e.engine))
	}
	w.connect(all, row("new connections", conns.unit, higher, 0), row("a new connection's cost over that with no engine", "", bound, 1.1))
	if s.theirRounds > 0 {
		all[2].engine.Kill()
	}
	free := row("added to ADD, if no policy can select the pod", "ms", bound, 1)
	w.timeAdds(own, bare, free, row("added to ADD otherwise", "ms", bound, 20))
	for _, e := range all {
		e.KillDaemon()
		// All namespaces share one table of connections, which the next size should find empty.
		e.Node.Run("conntrack", "--flush")
	}
}

func (w *workload) addEnforcer(c column, local int) *enforcer {
	n := w.Lab.AddNode(lab.NodeOptions{})
	n.SetSysctl("net/bridge/bridge-nf-call-iptables", "1")
	n.StartDaemon()
	e := &enforcer{contender: contender{n, c}, workload: w}
	for app := range local {
		e.pods = append(e.pods, n.Schedule(appPod(fmt.Sprint(n.Name, "-", app), app)).Launch())
	}
	o := appPod(n.Name+"-stranger", -1)
	o.Namespace = unguarded
	e.stranger = n.Schedule(o).Launch()
	w.pods += local + 1
	n.StopDaemon()
	return e
}

// start times an engine on a node that has no rules yet.
func (e *enforcer) start(r *row) {
	n := e.Node
	if e.column != ours {
		n.StartDaemon()
		e.engine = n.Daemon
	}
	if e.column == limit {
		return
	}
	e.awaitStranger(true, time.Now())
	begin := time.Now()
	if e.column == ours {
		n.Args = []string{"--network-policy"}
		e.engine = n.LaunchDaemon()
	} else {
		e.engine = n.StartKubeRouter()
	}
	r.add(e.column, e.awaitStranger(false, begin))
	n.WaitReady()
	e.rest()
}

// awaitStranger sends datagrams to the first pod until one arrives, or until one does not. None is answered, so each is judged anew.
func (e *enforcer) awaitStranger(arrives bool, since time.Time) float64 {
	var in, out *net.UDPConn
	e.pods[0].Must(func() (err error) { in, err = net.ListenUDP("udp4", &net.UDPAddr{Port: firstPort}); return err })
	defer func() { _ = in.Close() }()
	e.stranger.Must(func() (err error) { out, err = net.ListenUDP("udp4", nil); return err })
	defer func() { _ = out.Close() }()
	// On one node a datagram is delivered before the call returns. Three in a row rule out that one was merely late.
	var first time.Time
	for streak := 0; streak < 3; {
		if time.Since(since) > 3*lab.Patience {
			e.Fatalf("%s: the verdict never changed: %s", e.Node.Name, e.engine.Log())
		}
		sent := time.Now()
		_, _ = out.WriteToUDPAddrPort([]byte{0}, netip.AddrPortFrom(e.pods[0].IP(lab.V4), firstPort))
		_ = in.SetDeadline(time.Now().Add(5 * time.Millisecond))
		if _, err := in.Read([]byte{0}); (err == nil) != arrives {
			streak = 0
			time.Sleep(max(time.Millisecond, time.Since(since)/200) - time.Since(sent))
		} else if streak++; streak == 1 {
			first = sent
		}
	}
	return ms(first.Sub(since))
}

// rest waits until the engine and its children have all but stopped working.
func (e *enforcer) rest() {
	e.Node.Lab.Within(3*lab.Patience, "the engine comes to rest", func() error {
		before := e.cpu(e.engine)
		time.Sleep(250 * time.Millisecond)
		children := e.Node.Sh("cat /proc/%d/task/*/children 2>/dev/null || true", e.engine.Pid)
		if used := e.cpu(e.engine) - before; used > 3*time.Millisecond || children != "" {
			return fmt.Errorf("it used %v, and has the children %q", used, children)
		}
		return nil
	})
}

// changePolicies creates and deletes a policy that admits the stranger. It takes an even number of rounds.
func (e *enforcer) changePolicies(r *row, rounds int) {
	for round := range rounds {
		e.progress("changing policies for %s, round %d", e.Node.Name, round+1)
		admit, begin := round%2 == 0, time.Now()
		if admit {
			e.Request("POST", lab.Policies(namespaceOf(0)), fmt.Sprintf(`{"metadata": {"name": "guest"}, "spec": {"podSelector": %s,
				"ingress": [{"from": [{"namespaceSelector": {}, "podSelector": %s}]}]}}`, appSelector(0), appSelector(-1)), nil)
		} else {
			e.Request("DELETE", lab.Policies(namespaceOf(0))+"/guest", nil, nil)
		}
		r.add(e.column, e.awaitStranger(admit, begin))
		e.rest()
	}
}

// changeRemotePods makes changes that each alter what some local pod admits.
func (e *enforcer) changeRemotePods(r *row, rounds int) {
	node, addr := remotePlace(e.remotePods)
	for round := range rounds {
		e.progress("changing remote pods for %s, round %d", e.Node.Name, round+1)
		o := appPod("newcomer", 1)
		o.Spec, o.Spec.NodeName = *e.model.Spec.DeepCopy(), node
		path := lab.Pods(o.Namespace) + "/" + o.Name
		before := e.cpu(e.engine)
		e.Request("POST", lab.Pods(o.Namespace), o, nil)
		e.Request("PATCH", path+"/status", fmt.Sprintf(`{"status": {"phase": "Running", "hostIP": "172.16.0.1", "podIP": %q}}`, addr), nil)
		e.rest()
		e.Request("PATCH", path, `{"metadata": {"labels": {"app": "app-2"}}}`, nil)
		e.rest()
		e.Request("DELETE", path+"?gracePeriodSeconds=0", nil, nil)
		e.rest()
		r.add(e.column, ms(e.cpu(e.engine)-before)/3)
	}
}

func (w *workload) connect(all []*enforcer, rates, cost *row) {
	rates.paired = len(all) == int(columns)
	for round := range w.size(41, 1) {
		w.progress("connections, round %d", round+1)
		for _, e := range shuffled(all) {
			rates.add(e.column, conns.measure(e.pods[1].Host, e.pods[0].Host, e.pods[0].IP(lab.V4), 80*time.Millisecond))
		}
		cost.add(ours, rates.samples[limit][round]/rates.samples[ours][round])
	}
}

// timeAdds starts pods of apps that the node does not have yet, where there are such.
func (w *workload) timeAdds(own, bare *enforcer, free, selected *row) {
	var scheduled []*lab.APIPod
	pods := make([][]*lab.Pod, 3)
	for i := range w.size(40, 2) {
		for kind, e := range []*enforcer{own, own, bare} {
			o := appPod(fmt.Sprint("added-", kind, "-", i), (len(own.pods)+i)%w.apps)
			if kind == 0 {
				o.Namespace = unguarded
			}
			p := e.Schedule(o)
			scheduled, pods[kind] = append(scheduled, p), append(pods[kind], p.Pod)
		}
	}
	own.rest()
	add, _ := w.inTurn("under policy", pods)
	for i, base := range add[2] {
		free.add(ours, add[0][i]-base)
		selected.add(ours, add[1][i]-base)
	}
	for _, p := range scheduled {
		p.Delete()
	}
}
