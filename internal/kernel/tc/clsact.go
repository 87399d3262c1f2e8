package tc

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// filterPriority is late, so that filters added by others come first.
const filterPriority = 0xfff0

// Program is a loaded BPF program.
type Program struct {
	FD   int
	Name string
}

// Programs stands for the filters whose names start with it.
type Programs string

// AddClsact stops the device for a moment, unless it has the qdisc already.
func AddClsact(index int) error {
	if err := netlink.QdiscAdd(clsactOf(index)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding a clsact qdisc (module sch_ingress): %w", err)
	}
	return nil
}

// Attach runs programs on a device's ingress and egress.
func Attach(index int, ingress, egress Program) error {
	if err := AddClsact(index); err != nil {
		return err
	}
	if err := setFilter(index, netlink.HANDLE_MIN_EGRESS, egress); err != nil {
		return err
	}
	return setFilter(index, netlink.HANDLE_MIN_INGRESS, ingress)
}

func setFilter(index int, parent uint32, p Program) error {
	err := netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: index, Parent: parent, Handle: 1, Priority: filterPriority, Protocol: unix.ETH_P_ALL,
		},
		Fd: p.FD, Name: p.Name, DirectAction: true,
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

// IsGone reports whether err says that a device or its filter does not exist.
func IsGone(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT)
}

// filters is what a device's clsact qdisc holds.
type filters struct {
	ours                          []netlink.Filter
	foreignIngress, foreignEgress bool
}

func (ours Programs) filters(index int) (filters, error) {
	var found filters
	for parent, foreign := range map[uint32]*bool{
		netlink.HANDLE_MIN_INGRESS: &found.foreignIngress,
		netlink.HANDLE_MIN_EGRESS:  &found.foreignEgress,
	} {
		list, err := listFilters(index, parent)
		if err != nil {
			return found, fmt.Errorf("listing tc filters: %w", err)
		}
		for _, filter := range list {
			if bpf, ok := filter.(*netlink.BpfFilter); ok && strings.HasPrefix(bpf.Name, string(ours)) {
				found.ours = append(found.ours, filter)
			} else {
				*foreign = true
			}
		}
	}
	return found, nil
}

// Replace has our filters on a device run another program.
func (ours Programs) Replace(index int, p Program) error {
	found, err := ours.filters(index)
	for _, filter := range found.ours {
		if failed := setFilter(index, filter.Attrs().Parent, p); !IsGone(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// Remove deletes our filters from a device, and a qdisc that held nothing else. That
// stops the device for a moment, so a pod's port keeps it for as long as it lives.
func (ours Programs) Remove(index int) error {
	found, err := ours.filters(index)
	if err != nil || len(found.ours) == 0 {
		return err
	}
	link, err := netlink.LinkByIndex(index)
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
		return nil
	} else if err != nil {
		return fmt.Errorf("removing tc filters: %w", err)
	}
	// Where there is tcx, we add the qdisc to no other device.
	if isPort := link.Attrs().MasterIndex != 0 && link.Type() == "veth"; isPort || HasTCX() || found.foreignIngress || found.foreignEgress {
		for _, filter := range found.ours {
			err = errors.Join(err, netlink.FilterDel(filter))
		}
	} else {
		err = netlink.QdiscDel(clsactOf(index))
	}
	if err != nil && !IsGone(err) {
		return fmt.Errorf("removing tc filters: %w", err)
	}
	return nil
}

// Control is the traffic control on a device.
type Control struct {
	// A redirect from or past the device would skip these.
	Ingress, Egress bool
	// Ours counts our own clsact filters.
	Ours   int
	Clsact bool
}

// Controls returns that of each device, by its index.
func (ours Programs) Controls() (map[int]Control, error) {
	qdiscs, err := listQdiscs()
	if err != nil {
		return nil, err
	}
	controls := map[int]Control{}
	for _, q := range qdiscs {
		index := q.Attrs().LinkIndex
		c := controls[index]
		switch q.Type() {
		case "noqueue":
			continue
		case "ingress":
			c.Ingress = true
		case "clsact":
			found, err := ours.filters(index)
			if err != nil {
				return nil, err
			}
			c = Control{Ingress: found.foreignIngress, Egress: c.Egress || found.foreignEgress, Ours: len(found.ours), Clsact: true}
		default:
			c.Egress = true
		}
		controls[index] = c
	}
	return controls, nil
}
