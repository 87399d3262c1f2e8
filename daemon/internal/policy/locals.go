package policy

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/internal/pods/fence"
)

// A port is a pod on the bridge, with what has been decided for it.
type port struct {
	pods.Member
	// pod is nil until the API has told which it is.
	pod          *spec.LocalPod
	since        time.Time
	free, judged bool
}

func (p port) closed() bool { return !p.free && !p.judged }

func (p port) name() string {
	switch {
	case p.pod != nil:
		return p.pod.Namespace + "/" + p.pod.Name
	case p.Name != "":
		return p.Namespace + "/" + p.Name
	}
	return cmp.Or(p.Veth, p.Container)
}

// locals follows the bridge's pods.
type locals struct {
	roster pods.Roster
	// seen remembers the Pod, which leaves the API before its containers have to stop.
	seen map[pods.MemberID]*sighting
	// departed has the addresses whose pod has gone, with the cut that they wait for.
	departed map[netip.Addr]uint64
}

type sighting struct {
	since time.Time
	pod   *spec.LocalPod
	// A Pod that the watch has not brought is asked for, once.
	asked    bool
	answered atomic.Bool
	answer   atomic.Pointer[spec.LocalPod]
}

func (l *locals) read(ctx context.Context, settings layout.PodSettings, knocked []string, survey bool) error {
	if err := l.roster.Refresh(knocked...); err != nil || !survey {
		return err
	}
	return l.roster.Survey(ctx, settings)
}

// awaits reports whether an ADD has reason to wait longer.
func (l *locals) awaits(ports []port, veth string) bool {
	i := slices.IndexFunc(ports, func(p port) bool { return p.Veth == veth })
	if i < 0 || !ports[i].closed() {
		return false
	}
	s := l.seen[ports[i].MemberID]
	return ports[i].pod != nil || s.asked && (!s.answered.Load() || s.answer.Load() != nil)
}

// identify finds each port's Pod: by what the runtime said, or else by its address.
func (e *Enforcer) identify(listed []*spec.LocalPod, notice fence.Notice) (ports []port) {
	byName, byAddress := map[[2]string]*spec.LocalPod{}, map[netip.Addr]*spec.LocalPod{}
	for _, pod := range listed {
		byName[[2]string{pod.Namespace, pod.Name}] = pod
		for _, a := range pod.Addrs {
			if other := byAddress[a]; other == nil || other.Created < pod.Created {
				byAddress[a] = pod
			}
		}
	}
	seen, taken := map[pods.MemberID]*sighting{}, map[netip.Addr]bool{}
	for _, m := range slices.Backward(e.locals.roster.Members()) {
		// An older port with the same address is about to go.
		m.Addresses = slices.DeleteFunc(slices.Clone(m.Addresses), func(a netip.Addr) bool { return taken[a] })
		s := e.locals.seen[m.MemberID]
		if s == nil {
			s = &sighting{since: time.Now()}
		}
		fits := func(pod *spec.LocalPod) bool { return pod != nil && (m.UID == "" || m.UID == pod.UID) }
		pod := byName[[2]string{m.Namespace, m.Name}]
		for _, a := range m.Addresses {
			if taken[a] = true; m.Name == "" && pod == nil {
				pod = byAddress[a]
			}
		}
		switch answer := s.answer.Swap(nil); {
		case fits(pod):
			s.pod = pod
		case s.pod == nil && fits(answer):
			s.pod = answer
		case s.pod == nil && !s.asked && m.Name != "" && !notice.Frees(m.Namespace):
			s.asked = true
			go e.ask(s, m)
		}
		seen[m.MemberID], ports = s, append(ports, port{Member: m, pod: s.pod, since: s.since})
	}
	e.locals.seen = seen
	return ports
}

// ask fails in silence: the watch will bring the Pod if there is one, and report says if it does not.
func (e *Enforcer) ask(s *sighting, m pods.Member) {
	ctx, cancel := context.WithTimeout(e.life, fence.Patience)
	defer cancel()
	if pod, err := e.source.Pod(ctx, m.Namespace, m.Name); err == nil {
		s.answer.Store(pod)
	}
	s.answered.Store(true)
	e.order(portsChanged)
	e.events.Wake()
}

// sharedContent decides on each port, and returns what the sets should hold that the plugin writes too.
func (e *Enforcer) sharedContent(ports []port, notice fence.Notice, have fence.Content) fence.Content {
	want, live := fence.Content{}, map[netip.Addr]bool{}
	for i := range ports {
		p := &ports[i]
		namespace, known := p.Namespace, p.Recorded || p.Namespace != ""
		if p.pod != nil {
			namespace, known = p.pod.Namespace, true
		}
		p.free = known && notice.Frees(namespace)
		for _, a := range p.Addresses {
			live[a] = true
			// While the compiler waits for a list, it may know the address's last pod.
			if local, judged := e.compiler.Local(a); judged && p.pod != nil && local.Pod.UID == p.pod.UID {
				p.judged, p.free = true, local.Free
				tables.AddJudged(want, a, local.Class)
			}
		}
		router := known && slices.Contains(notice.Routers, namespace)
		fenced := fence.Port{Veth: p.Veth, MACs: p.MACs, Addresses: p.Addresses, Free: p.free, Router: router}
		if !p.free {
			// The rules judge only the node's present ranges, so a pod from before a renumbering must not speak.
			outdated := func(a netip.Addr) bool { return !inet.Contains(e.writer.PodCIDRs, a) }
			fenced.Addresses = slices.DeleteFunc(slices.Clone(p.Addresses), outdated)
		}
		fenced.AddTo(want)
	}
	e.keepDeparted(have, want, live)
	return want
}

// keepDeparted leaves an address in the sets until its last pod's connections have been cut. That is how the plugin knows that it
// must cut them itself, before the next pod gets the address.
func (e *Enforcer) keepDeparted(have, want fence.Content, live map[netip.Addr]bool) {
	departed := map[netip.Addr]uint64{}
	for _, set := range slices.Concat(fence.Free[:], fence.Judged[:]) {
		for _, element := range have[set] {
			a := addressOf(element)
			if live[a] {
				continue
			}
			cut := max(departed[a], e.locals.departed[a])
			if cut == 0 && !pods.IsLeased(a) {
				cut = e.Cutter.request()
			}
			if cut == 0 || !e.Cutter.hasDone(cut) {
				departed[a] = cut
				want.Add(set, element)
			}
		}
	}
	maps.DeleteFunc(departed, func(_ netip.Addr, cut uint64) bool { return cut == 0 })
	e.locals.departed = departed
	e.Cutter.awaited.Store(len(departed) > 0)
}

// closesAny reports whether a port ceases to be free.
func closesAny(have, want fence.Content) bool {
	for _, set := range fence.Free {
		if slices.ContainsFunc(have[set], func(e nft.Element) bool {
			return !slices.Contains(want[set], e) && pods.IsLeased(addressOf(e))
		}) {
			return true
		}
	}
	return false
}

func addressOf(e nft.Element) netip.Addr {
	a, _ := netip.AddrFromSlice([]byte(e.Key))
	return a
}
