// Package tc sets up traffic control: queueing disciplines and filters.
package tc

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// priority is that of the redirecting filter.
const priority = 10

// Bucket is a token bucket filter. Rate is in bytes a second, the rest in bytes.
type Bucket struct {
	Rate, Burst, Queue uint64
}

// Ticks returns the burst as the kernel takes it: a time, in units of 64 ns.
func (b Bucket) Ticks() uint32 {
	return uint32(min(math.Ceil(float64(b.Burst)/float64(b.Rate)*1e9/64), math.MaxUint32))
}

// Limit makes b the root queueing discipline of a link, over whatever is there.
func Limit(l rtnl.Link, b Bucket) error {
	root := netlink.QdiscAttrs{LinkIndex: l.Index, Parent: netlink.HANDLE_ROOT}
	if l.Qdisc != "tbf" {
		// Another kind under the same handle cannot be replaced. A default one
		// cannot be deleted, and need not be.
		_ = netlink.QdiscDel(&netlink.GenericQdisc{QdiscType: l.Qdisc, QdiscAttrs: root})
	}
	root.Handle = netlink.MakeHandle(1, 0)
	return netlink.QdiscReplace(&netlink.Tbf{QdiscAttrs: root, Rate: b.Rate, Limit: uint32(b.Queue), Buffer: b.Ticks()})
}

// Rates returns the rate of each link that has a Bucket, by index.
func Rates() (map[int]uint64, error) {
	qdiscs, err := listQdiscs()
	if err != nil {
		return nil, err
	}
	rates := map[int]uint64{}
	for _, q := range qdiscs {
		if tbf, ok := q.(*netlink.Tbf); ok && tbf.Parent == netlink.HANDLE_ROOT {
			rates[tbf.LinkIndex] = tbf.Rate
		}
	}
	return rates, nil
}

// Redirect sends all that one link receives out through another.
func Redirect(from, to int) error {
	ingress := netlink.QdiscAttrs{LinkIndex: from, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}
	filter := netlink.FilterAttrs{LinkIndex: from, Parent: netlink.HANDLE_MIN_INGRESS, Priority: priority, Protocol: unix.ETH_P_ALL}
	if err := netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: ingress}); errors.Is(err, unix.EEXIST) {
		// An old filter may point to a link that is gone.
		_ = netlink.FilterDel(&netlink.U32{FilterAttrs: filter})
	} else if err != nil {
		return err
	}
	return netlink.FilterAdd(&netlink.U32{FilterAttrs: filter, Actions: []netlink.Action{netlink.NewMirredAction(to)}})
}

// Redirects reports whether what Redirect does is in place.
func Redirects(from, to int) bool {
	filters, _ := listFilters(from, netlink.HANDLE_MIN_INGRESS)
	return slices.ContainsFunc(filters, func(f netlink.Filter) bool {
		u32, ok := f.(*netlink.U32)
		return ok && u32.RedirIndex == to
	})
}

// retry has kernel.Retry repeat a dump of vishvananda/netlink.
func retry[T any](dump func() (T, error)) (T, error) {
	return kernel.Retry(func() (T, error) {
		result, err := dump()
		if errors.Is(err, netlink.ErrDumpInterrupted) {
			err = kernel.ErrInterrupted
		}
		return result, err
	})
}

func listQdiscs() ([]netlink.Qdisc, error) {
	qdiscs, err := retry(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("listing qdiscs: %w", err)
	}
	return qdiscs, nil
}

func listFilters(index int, parent uint32) ([]netlink.Filter, error) {
	link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
	return retry(func() ([]netlink.Filter, error) { return netlink.FilterList(link, parent) })
}
