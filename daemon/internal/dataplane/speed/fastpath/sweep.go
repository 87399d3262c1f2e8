package fastpath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/pods"
)

// An order is a frame that the programs on a door take for themselves. These
// mirror bpf/sweep.h, and must stay understood across releases.
type order uint32

const (
	orderBegin order = iota + 1
	orderStop
	orderGoOn

	orderEthertype = 0x88b5
	orderMagic     = "k3sn"
	// The programs write their notes over an order, so it has their length.
	orderSize = 74

	// A full table takes 256.
	maxOrders = 1000
)

// ErrUnheard means that conntrack does not learn what it has missed.
var ErrUnheard = errors.New("conntrack does not get the fast path's notes")

// frame has an address that no switch passes on, in case no program takes it.
func (o order) frame() []byte {
	frame := binary.BigEndian.AppendUint16([]byte{0x01, 0x80, 0xc2, 0, 0, 0x0e, 2, 0, 0, 0, 0, 0}, orderEthertype)
	frame = binary.BigEndian.AppendUint32(append(frame, orderMagic...), uint32(o))
	return append(frame, make([]byte, orderSize-len(frame))...)
}

// sweep has the programs on a device hand connections back, and waits until they
// have. If conntrack does not hear them, it relaxes the pods' connections instead.
func sweep(s *packet.Socket, index int, o order) error {
	for range maxOrders {
		if err := s.Send(index, orderEthertype, o.frame()); !errors.Is(err, unix.ENOBUFS) {
			return err
		}
		o = orderGoOn
		time.Sleep(time.Millisecond)
	}
	node, err := pods.ReadSettings()
	if err == nil {
		err = relax(node.PodCIDRs)
	}
	return errors.Join(ErrUnheard, err)
}

func isDown(err error) bool { return errors.Is(err, unix.ENETDOWN) || errors.Is(err, unix.ENXIO) }

// sweepBy uses the first of these doors that is up.
func (f *FastPath) sweepBy(o order, doors ...map[int]door) error {
	for _, some := range doors {
		for index := range some {
			if err := sweep(f.orders, index, o); !isDown(err) {
				return err
			}
		}
	}
	return nil
}

// Sweep gives quiet connections back to conntrack. Unless it is called every few
// seconds, the programs take the daemon for dead and grant no more permits.
func (f *FastPath) Sweep() error {
	f.doorsMu.Lock()
	defer f.doorsMu.Unlock()
	return f.sweepBy(orderBegin, f.doors)
}

// dismiss winds up the programs that an earlier daemon has left on these devices. They then do nothing, for good.
func dismiss(indexes []int) error {
	if len(indexes) == 0 {
		return nil
	}
	orders, err := packet.Open()
	if err != nil {
		return err
	}
	defer orders.Close()
	// Some of the devices may have idle programs, which take no orders.
	for _, index := range indexes {
		err := sweep(orders, index, orderStop)
		if errors.Is(err, ErrUnheard) {
			break
		} else if err != nil && !isDown(err) {
			return fmt.Errorf("stopping the programs of an earlier daemon: %w", err)
		}
	}
	return nil
}
