package fastpath

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/tc"
)

// filterPriority is late, so that filters added by others come first.
const filterPriority = 0xfff0

// addFilter attaches a program on a kernel that has no tcx.
func (f *FastPath) addFilter(index int, hook ebpf.AttachType, name string) error {
	if err := netlink.QdiscAdd(clsactOf(index)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding a clsact qdisc (module sch_ingress): %w", err)
	}
	if hook == ebpf.AttachTCXEgress {
		return f.setFilter(index, netlink.HANDLE_MIN_EGRESS, name)
	}
	return f.setFilter(index, netlink.HANDLE_MIN_INGRESS, name)
}

func (f *FastPath) setFilter(index int, parent uint32, name string) error {
	err := netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: index, Parent: parent, Handle: 1, Priority: filterPriority, Protocol: unix.ETH_P_ALL,
		},
		Fd: f.programs.Programs[name].FD(), Name: name, DirectAction: true,
	})
	if err != nil {
		return fmt.Errorf("adding a filter (module cls_bpf): %w", err)
	}
	return nil
}

func clsactOf(index int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

func isGone(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT)
}

// filters is what a device's clsact qdisc holds.
type filters struct {
	ours                          []netlink.Filter
	foreignIngress, foreignEgress bool
}

func listFilters(index int) (filters, error) {
	var found filters
	dev := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
	for parent, foreign := range map[uint32]*bool{
		netlink.HANDLE_MIN_INGRESS: &found.foreignIngress,
		netlink.HANDLE_MIN_EGRESS:  &found.foreignEgress,
	} {
		list, err := tc.Retry(func() ([]netlink.Filter, error) { return netlink.FilterList(dev, parent) })
		if err != nil {
			return found, fmt.Errorf("listing tc filters: %w", err)
		}
		for _, filter := range list {
			if bpf, ok := filter.(*netlink.BpfFilter); ok && strings.HasPrefix(bpf.Name, programPrefix) {
				found.ours = append(found.ours, filter)
			} else {
				*foreign = true
			}
		}
	}
	return found, nil
}

// idleFilters makes our filters on a device do nothing. They stay, and mark the
// qdisc as ours: deleting and adding it stops the device for a moment, and a
// restart must lose no packet.
func (f *FastPath) idleFilters(index int) error {
	found, err := listFilters(index)
	for _, filter := range found.ours {
		if failed := f.setFilter(index, filter.Attrs().Parent, programPrefix+"idle"); !isGone(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// removeFilters deletes our filters from a device, and a qdisc that held
// nothing else.
func removeFilters(index int) error {
	found, err := listFilters(index)
	if err != nil || len(found.ours) == 0 {
		return err
	}
	if found.foreignIngress || found.foreignEgress {
		for _, filter := range found.ours {
			err = errors.Join(err, netlink.FilterDel(filter))
		}
	} else {
		err = netlink.QdiscDel(clsactOf(index))
	}
	if err != nil && !isGone(err) {
		return fmt.Errorf("removing the fast path's tc filters: %w", err)
	}
	return nil
}

// eachClsact calls do with the ifindex of each device that has a clsact qdisc.
func eachClsact(do func(index int) error) error {
	qdiscs, err := listQdiscs()
	if err != nil {
		return err
	}
	for _, q := range qdiscs {
		if q.Type() == "clsact" {
			err = errors.Join(err, do(q.Attrs().LinkIndex))
		}
	}
	return err
}

// control is the traffic control on a device.
type control struct {
	// A redirect from or past the device would skip these.
	ingress, egress bool
	// ours counts our own clsact filters.
	ours int
}

func listControls() (map[int]control, error) {
	qdiscs, err := listQdiscs()
	if err != nil {
		return nil, err
	}
	controls := map[int]control{}
	for _, q := range qdiscs {
		index := q.Attrs().LinkIndex
		c := controls[index]
		switch q.Type() {
		case "noqueue":
			continue
		case "ingress":
			c.ingress = true
		case "clsact":
			found, err := listFilters(index)
			if err != nil {
				return nil, err
			}
			c = control{ingress: found.foreignIngress, egress: c.egress || found.foreignEgress, ours: len(found.ours)}
		default:
			c.egress = true
		}
		controls[index] = c
	}
	return controls, nil
}

func listQdiscs() ([]netlink.Qdisc, error) {
	qdiscs, err := tc.Retry(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("listing qdiscs: %w", err)
	}
	return qdiscs, nil
}
