package tc

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// SourceFor returns the source MAC by which Inject knows the frames for a link.
func SourceFor(link int) (mac inet.MAC) {
	binary.BigEndian.PutUint32(mac[:], uint32(link))
	return mac
}

// Inject has the frames that are sent out of one link arrive on others, as if from their far
// side. It takes over that link's traffic control, and changes nothing on the others.
func Inject(from int, into []int) error {
	filters, _ := listFilters(from, netlink.HANDLE_MIN_EGRESS)
	var have []int
	for _, f := range filters {
		if u32, ok := f.(*netlink.U32); ok {
			have = append(have, u32.RedirIndex)
		}
	}
	if slices.Equal(have, into) {
		return nil
	}
	if len(filters) > 0 {
		_ = netlink.QdiscDel(clsactOf(from)) // else adding fails
	}
	if err := AddClsact(from); err != nil {
		return err
	}
	const sourceMAC = -8 // from the IP header
	for i, link := range into {
		arrive := netlink.NewMirredAction(link)
		arrive.MirredAction = netlink.TCA_INGRESS_REDIR
		place := netlink.FilterAttrs{LinkIndex: from, Parent: netlink.HANDLE_MIN_EGRESS, Priority: uint16(i + 1), Protocol: unix.ETH_P_ALL}
		keys := []netlink.TcU32Key{{Off: sourceMAC, Mask: ^uint32(0), Val: uint32(link)}}
		err := netlink.FilterAdd(&netlink.U32{
			FilterAttrs: place,
			Sel:         &netlink.TcU32Sel{Flags: netlink.TC_U32_TERMINAL, Keys: keys},
			Actions:     []netlink.Action{arrive},
		})
		if err != nil {
			return fmt.Errorf("adding a filter (modules cls_u32 and act_mirred): %w", err)
		}
	}
	return nil
}
