// Package shaping limits a pod's bandwidth. What goes to the pod is queued on
// its veth. What comes from it is redirected to an IFB device and queued there,
// out of the pod's reach.
package shaping

import (
	"errors"
	"fmt"
	"math"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	link "k3snet.io/k3snet/internal/pods/bridge"
)

// The range of a rate, in bits a second. It is what the kubelet allows.
const (
	MinRate = 1_000
	MaxRate = 1_000_000_000_000_000
)

const filterPriority = 10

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

// bucket returns the sizes in bytes of the token bucket and of the queue.
func (l Limit) bucket(mtu int) (burst, queue uint64) {
	rate := l.Rate / 8
	// Runtimes send 2^31-1 or 2^32-1 for "unset", which would let hundreds of
	// megabytes through before the limit began.
	if burst = l.Burst / 8; burst == 0 || l.Burst >= math.MaxInt32 || burst > rate/2 {
		burst = rate / 40 // 25 ms: several ticks of the slowest kernel clock
	}
	burst = min(max(burst, 2*uint64(mtu+64)), 1<<30)
	return burst, burst + min(max(rate/20, 64<<10), 1<<30)
}

func (l Limit) qdisc(on link.Link) *netlink.Tbf {
	burst, queue := l.bucket(on.MTU)
	// The kernel takes the bucket as a time, in ticks of 64 ns.
	ticks := math.Ceil(float64(burst) / float64(l.Rate/8) * 1e9 / 64)
	return &netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: on.Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		Rate:       l.Rate / 8, Limit: uint32(queue), Buffer: uint32(min(ticks, math.MaxUint32)),
	}
}

func device(l link.Link) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: l.Index, Name: l.Name}}
}

// Apply installs the limits on a pod's veth, over whatever is there.
func Apply(c *link.Conn, port link.Link, l Limits) error {
	if err := apply(c, port, l); err != nil {
		return fmt.Errorf("limit bandwidth on %s (the kernel needs sch_tbf, and for egress sch_ingress, cls_u32 and act_mirred): %w", port.Name, err)
	}
	return nil
}

func apply(c *link.Conn, port link.Link, l Limits) error {
	if l.ToPod.Rate > 0 {
		if err := setRoot(port, l.ToPod); err != nil {
			return err
		}
	}
	if l.FromPod.Rate == 0 {
		return nil
	}
	ifb, err := c.EnsureIFB(link.IFBName(port.Name), port.MTU)
	if err != nil {
		return err
	}
	if err := setRoot(ifb, l.FromPod); err != nil {
		return err
	}
	ingress := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: port.Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}}
	filter := &netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: port.Index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: filterPriority, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{netlink.NewMirredAction(ifb.Index)},
	}
	if err := netlink.QdiscAdd(ingress); errors.Is(err, unix.EEXIST) {
		// An old filter may point to an IFB that is gone.
		_ = netlink.FilterDel(&netlink.U32{FilterAttrs: filter.FilterAttrs})
	} else if err != nil {
		return err
	}
	return netlink.FilterAdd(filter)
}

func setRoot(on link.Link, l Limit) error {
	if on.Qdisc != "tbf" {
		// Another kind under the same handle cannot be replaced. A default one
		// cannot be deleted, and need not be.
		_ = netlink.QdiscDel(&netlink.GenericQdisc{QdiscType: on.Qdisc, QdiscAttrs: netlink.QdiscAttrs{LinkIndex: on.Index, Parent: netlink.HANDLE_ROOT}})
	}
	return netlink.QdiscReplace(l.qdisc(on))
}

// Rates holds the rate, in bytes a second, of each link that has one, by index.
type Rates map[int]uint64

// ReadRates reads the rates of all links.
func ReadRates() (Rates, error) {
	qdiscs, err := netlink.QdiscList(nil)
	if err != nil {
		return nil, fmt.Errorf("list queueing disciplines: %w", err)
	}
	rates := Rates{}
	for _, q := range qdiscs {
		if tbf, ok := q.(*netlink.Tbf); ok && tbf.Parent == netlink.HANDLE_ROOT {
			rates[tbf.LinkIndex] = tbf.Rate
		}
	}
	return rates, nil
}

// Fault says how a pod's shaping differs from l. It is empty if it does not.
func (r Rates) Fault(c *link.Conn, port link.Link, ifbName string, l Limits) string {
	if l.ToPod.Rate > 0 && r[port.Index] != l.ToPod.Rate/8 {
		return fmt.Sprintf("%s does not limit ingress bandwidth to %d bit/s", port.Name, l.ToPod.Rate)
	}
	if l.FromPod.Rate == 0 {
		return ""
	}
	ifb, err := c.Get(ifbName)
	if err != nil || !ifb.Up() || r[ifb.Index] != l.FromPod.Rate/8 {
		return fmt.Sprintf("%s does not limit egress bandwidth to %d bit/s", ifbName, l.FromPod.Rate)
	}
	filters, _ := netlink.FilterList(device(port), netlink.HANDLE_MIN_INGRESS)
	for _, f := range filters {
		if u32, ok := f.(*netlink.U32); ok && u32.RedirIndex == ifb.Index {
			return ""
		}
	}
	return fmt.Sprintf("%s does not redirect to %s, which limits egress bandwidth", port.Name, ifbName)
}
