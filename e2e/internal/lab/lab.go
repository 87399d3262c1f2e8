// Package lab builds small clusters out of namespaces, for tests, benchmarks
// and the demo. Labs do not see each other, so all use the same addresses:
//
//	                 Outside 198.51.100.2, 2001:db8:100::2 (no route to pods)
//	                    |
//	API 192.168.79.2 - Router
//	    fd00:79::2      |
//	       LAN ---------+------------ 192.168.77.0/24, fd00:77::/64
//	            |              |
//	       n1 .11, ::11   n2 .12, ::12
//	       10.42.1.0/24   10.42.2.0/24, fd00:42:0:2::/64
//
// Methods that return no error end the test that made the lab when they fail,
// so they belong on that test's goroutine. Those that return one may be called
// from any.
package lab

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// T is the part of testing.TB that a lab uses.
type T interface {
	Cleanup(func())
	Errorf(format string, args ...any)
	Failed() bool
	Fatalf(format string, args ...any)
	Helper()
	Logf(format string, args ...any)
	Name() string
	Skipf(format string, args ...any)
}

// Family is an IP version.
type Family int

// The families.
const (
	V4 Family = 4
	V6 Family = 6
)

func (f Family) String() string { return fmt.Sprintf("IPv%d", int(f)) }

// FamilyOf returns a's family.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return V4
	}
	return V6
}

// Stack says which families the pods and the underlay have.
type Stack int

// The stacks.
const (
	IPv4 Stack = iota
	IPv6
	Dual
	DualOnIPv4 // dual-stack pods on nodes that have only IPv4
)

func (s Stack) String() string { return [...]string{"ipv4", "ipv6", "dual", "dual-on-ipv4"}[s] }

// Pods returns the pods' families.
func (s Stack) Pods() []Family { return [...][]Family{{V4}, {V6}, {V4, V6}, {V4, V6}}[s] }

// Underlay returns the nodes' families.
func (s Stack) Underlay() []Family { return [...][]Family{{V4}, {V6}, {V4, V6}, {V4}}[s] }

// Options describe a lab. The zero value has no nodes, IPv4 and a nodes file.
type Options struct {
	Nodes int
	Stack Stack
	// API gives the daemons a real API server in place of the nodes file.
	API bool
	// APIArgs are added to kube-apiserver's flags, and imply API.
	APIArgs []string
	// Args and Env are the first values of each Node's fields of that name.
	Args []string
	Env  []string
	// NoDaemon leaves starting the daemons to the test.
	NoDaemon bool
	// NoPlugin leaves /opt/cni/bin empty.
	NoPlugin bool
	// Unlisted keeps nodes out of the API and the nodes file.
	Unlisted bool
	// CheckRollouts lets a daemon stay unready when new settings cut it off. Most tests that do that mean to.
	CheckRollouts bool
	// MTU is the underlay's. Zero means 1500.
	MTU int
}

// Lab is one cluster with its network.
type Lab struct {
	T       T
	Options Options
	// Dir is a scratch directory that has the same path on every node.
	Dir     string
	Router  *Host
	Outside *Host
	LAN     *Network
	// API is nil in a lab with a nodes file.
	API   *API
	Nodes []*Node

	mu       sync.Mutex
	hosts    []*Host
	networks int
	ports    int
	numbered int // nodes ever added
}

// New builds a lab that lasts until the test ends. Unless told otherwise it
// starts the daemons and waits until each is ready.
func New(t T, o Options) *Lab {
	t.Helper()
	needSandbox(t)
	Need(t, "ip")
	dir, err := os.MkdirTemp(scratch, "lab")
	must(t, err)
	if o.MTU == 0 {
		o.MTU = 1500
	}
	l := &Lab{T: t, Options: o, Dir: dir}
	t.Cleanup(l.close)

	l.Router = l.AddHost("router")
	l.Router.Forward()
	l.LAN = l.AddNetwork("lan", "192.168.77.1/24", "fd00:77::1/64")
	l.Outside = l.AddHost("outside")
	wan := l.AddNetwork("wan", "198.51.100.1/24", "2001:db8:100::1/64")
	l.Outside.Plug(wan, "eth0", "198.51.100.2/24", "2001:db8:100::2/64")
	l.Outside.Serve(Port)
	if o.API || o.APIArgs != nil {
		l.leaseAPI()
	}
	for range o.Nodes {
		l.AddNode(NodeOptions{NoDaemon: true})
	}
	if !o.NoDaemon {
		l.StartDaemons()
	}
	return l
}

func (l *Lab) close() {
	for _, h := range slices.Backward(l.hosts) {
		h.close()
	}
	for _, h := range l.hosts {
		h.checkLogs(l.T)
	}
	if l.T.Failed() {
		for _, h := range l.hosts {
			h.showLogs(l.T)
		}
	}
	if l.API != nil {
		l.API.release()
	}
	_ = os.RemoveAll(l.Dir)
}

// Families returns the pods' families.
func (l *Lab) Families() []Family { return l.Options.Stack.Pods() }

// ClusterCIDR returns the ranges that hold all default podCIDRs, as
// --cluster-cidr takes them.
func (s Stack) ClusterCIDR() string {
	return strings.Join(only(s.Pods(), "10.42.0.0/16", "fd00:42::/56"), ",")
}

// only returns those of v4 and v6 that are in families.
func only(families []Family, v4, v6 string) []string {
	var out []string
	for _, f := range families {
		out = append(out, map[Family]string{V4: v4, V6: v6}[f])
	}
	return out
}

// Must ends the test if err is not nil.
func (l *Lab) Must(err error) {
	l.T.Helper()
	must(l.T, err)
}

func must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Patience is how long anything that should happen is waited for.
var Patience = slowerInVM(60 * time.Second)

// Eventually calls check until it returns nil, and returns how long that took.
// After Patience it ends the test with check's last error.
func (l *Lab) Eventually(what string, check func() error) time.Duration {
	l.T.Helper()
	return l.Within(Patience, what, check)
}

// Within is Eventually with a limit of the caller's.
func (l *Lab) Within(limit time.Duration, what string, check func() error) time.Duration {
	l.T.Helper()
	start := time.Now()
	if err := poll(limit, check); err != nil {
		l.T.Fatalf("waited %v for this: %s: %v", limit, what, err)
	}
	return time.Since(start)
}

// Consistently ends the test if check fails at any time during d.
func (l *Lab) Consistently(d time.Duration, what string, check func() error) {
	l.T.Helper()
	for end := time.Now().Add(d); ; time.Sleep(50 * time.Millisecond) {
		if err := check(); err != nil {
			l.T.Fatalf("this did not hold: %s: %v", what, err)
		}
		if time.Now().After(end) {
			return
		}
	}
}

func poll(limit time.Duration, check func() error) error {
	end := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		err := check()
		if err == nil || time.Now().After(end) {
			return err
		}
		time.Sleep(pause)
	}
}

func prefixes(texts []string) []netip.Prefix {
	var out []netip.Prefix
	for _, s := range texts {
		out = append(out, netip.MustParsePrefix(s))
	}
	return out
}

// pick returns the first prefix of a family, or the zero value.
func pick(list []netip.Prefix, f Family) netip.Prefix {
	for _, p := range list {
		if FamilyOf(p.Addr()) == f {
			return p
		}
	}
	return netip.Prefix{}
}
