package namespace

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/containernetworking/plugins/pkg/ns"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

func TestOpenRefusesAllButAnotherNetworkNamespace(t *testing.T) {
	fifo := t.TempDir() + "/fifo"
	kerneltest.Must(t, unix.Mkfifo(fifo, 0o600))
	for path, want := range map[string]string{
		fifo:                       "is not a network namespace",
		"/proc/self/status":        "is not a network namespace",
		"/proc/self/ns/uts":        "is not a network namespace",
		"/proc/thread-self/ns/net": "is the node's own",
	} {
		if _, err := Open(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
	if _, err := Open(fifo + "-gone"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing path gave %v", err)
	}
}

func TestDoWorksInsideThePod(t *testing.T) {
	kerneltest.Isolate(t)
	made, err := ns.TempNetNS()
	kerneltest.Must(t, err)
	defer made.Close()
	pod, err := Open(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), made.Fd()))
	kerneltest.Must(t, err)
	defer pod.Close()
	node, err := rtnl.Dial()
	kerneltest.Must(t, err)
	defer node.Close()
	kerneltest.Must(t, node.CreateVeth("near", "far", pod.Descriptor(), 1400))
	kerneltest.Sh(t, "ip address add 192.0.2.1/24 dev lo")

	var near rtnl.Link
	kerneltest.Must(t, pod.Do(func(c *rtnl.Conn) error {
		far, farErr := c.LinkByName("far")
		near, err = node.LinkByName("near")
		_, sysctlErr := sysctl.Ensure("ipv4/ip_default_ttl", "33")
		address := rtnl.Address{Link: far.Index, Prefix: netip.MustParsePrefix("10.42.1.2/24")}
		return errors.Join(farErr, err, sysctlErr, c.AddAddress(address))
	}))
	inside, err := node.FarAddresses(near)
	if err != nil || len(inside) != 1 || inside[0].Prefix.String() != "10.42.1.2/24" || near.MTU != 1400 {
		t.Errorf("behind %+v are %v, %v", near, inside, err)
	}
	if ttl, _ := sysctl.Get("ipv4/ip_default_ttl"); ttl != "64" {
		t.Errorf("the pod's setting reached the node, whose TTL is %s", ttl)
	}
}
