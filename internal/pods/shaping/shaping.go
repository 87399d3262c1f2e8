// Package shaping limits a pod's bandwidth. What goes to the pod is queued on
// its veth. What comes from it is redirected to an IFB device and queued there,
// out of the pod's reach.
package shaping

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// The range of a rate, in bits a second. It is what the kubelet allows.
const (
	MinRate = 1_000
	MaxRate = 1_000_000_000_000_000
)

// Limit is one direction's limit. A zero Rate means none.
type Limit struct {
	// Rate is in bits a second, Burst in bits.
	Rate  uint64 `json:"rate,omitempty"`
	Burst uint64 `json:"burst,omitempty"`
}

// Limits are a pod's limits.
type Limits struct {
	ToPod   Limit `json:"toPod,omitzero"`
	FromPod Limit `json:"fromPod,omitzero"`
}

func (l Limit) bucket(mtu int) tc.Bucket {
	rate, burst := l.Rate/8, l.Burst/8
	// Runtimes send 2^31-1 or 2^32-1 for "unset", which would let hundreds of
	// megabytes through before the limit began.
	if burst == 0 || l.Burst >= math.MaxInt32 || burst > rate/2 {
		burst = rate / 40 // 25 ms: several ticks of the slowest kernel clock
	}
	burst = min(max(burst, 2*uint64(mtu+64)), 1<<30)
	return tc.Bucket{Rate: rate, Burst: burst, Queue: burst + min(max(rate/20, 64<<10), 1<<30)}
}

// Apply installs the limits on a pod's veth, over whatever is there.
func Apply(c *rtnl.Conn, port rtnl.Link, l Limits) error {
	if err := apply(c, port, l); err != nil {
		return fmt.Errorf("limit bandwidth on %s (the kernel needs sch_tbf, and for egress sch_ingress, cls_u32 and act_mirred): %w",
			port.Name, err)
	}
	return nil
}

func apply(c *rtnl.Conn, port rtnl.Link, l Limits) error {
	if l.ToPod.Rate > 0 {
		if err := tc.Limit(port, l.ToPod.bucket(port.MTU)); err != nil {
			return err
		}
	}
	if l.FromPod.Rate == 0 {
		return nil
	}
	ifb, err := ensureIFB(c, bridge.IFBName(port.Name), port.MTU)
	if err != nil {
		return err
	}
	if err := tc.Limit(ifb, l.FromPod.bucket(ifb.MTU)); err != nil {
		return err
	}
	return tc.Redirect(port.Index, ifb.Index)
}

// ensureIFB returns the named IFB device, made and brought up if need be.
func ensureIFB(c *rtnl.Conn, name string, mtu int) (rtnl.Link, error) {
	if err := c.CreateLink(name, "ifb", rtnl.MTU(mtu)); err != nil && !errors.Is(err, unix.EEXIST) {
		return rtnl.Link{}, fmt.Errorf("create %s (the kernel needs the ifb module): %w", name, err)
	}
	ifb, err := c.LinkByName(name)
	if err != nil || ifb.Up {
		return ifb, err
	}
	_ = sysctl.SetIfPresent(sysctl.IPv6(name, "disable_ipv6"), "1") // only spares the node some routes
	return ifb, c.SetLink(ifb, rtnl.Up(true))
}

// Fault says how a pod's shaping differs from l, given tc.Rates. It is empty if it does not.
func (l Limits) Fault(c *rtnl.Conn, rates map[int]uint64, port rtnl.Link, ifbName string) string {
	if l.ToPod.Rate > 0 && rates[port.Index] != l.ToPod.Rate/8 {
		return fmt.Sprintf("%s does not limit ingress bandwidth to %d bit/s", port.Name, l.ToPod.Rate)
	}
	if l.FromPod.Rate == 0 {
		return ""
	}
	ifb, err := c.LinkByName(ifbName)
	if err != nil || !ifb.Up || rates[ifb.Index] != l.FromPod.Rate/8 {
		return fmt.Sprintf("%s does not limit egress bandwidth to %d bit/s", ifbName, l.FromPod.Rate)
	}
	if !tc.Redirects(port.Index, ifb.Index) {
		return fmt.Sprintf("%s does not redirect to %s, which limits egress bandwidth", port.Name, ifbName)
	}
	return ""
}
