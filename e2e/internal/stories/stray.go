package stories

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// stray sends a RST from the client's port, at some distance from its next sequence number.
func stray(distance int32) step {
	return onConnection(fmt.Sprintf("a RST strays by %d", distance), func(a *actor) error {
		const sendQueue, repairOffQuietly = 2, -1
		var next int
		err := onSocket(a.ends[client], func(fd int) (err error) {
			set := func(option, value int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, option, value) }
			if err = errors.Join(set(unix.TCP_REPAIR, 1), set(unix.TCP_REPAIR_QUEUE, sendQueue)); err == nil {
				next, err = unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUEUE_SEQ)
			}
			return errors.Join(err, set(unix.TCP_REPAIR_QUEUE, 0), set(unix.TCP_REPAIR, repairOffQuietly))
		})
		if err != nil {
			return err
		}
		raw, err := a.client.Dial(fmt.Sprintf("ip%d:6", a.family), a.dst.Addr().String())
		if err != nil {
			return err
		}
		_, err = raw.Write(bareRST(a.source(), a.dst, uint32(next)+uint32(distance)))
		return errors.Join(err, raw.Close())
	})
}

func bareRST(from, to netip.AddrPort, seq uint32) []byte {
	const headerAndRST, checksumAt = 0x5004, 16
	tcp, _ := binary.Append(nil, binary.BigEndian,
		[]uint16{from.Port(), to.Port(), uint16(seq >> 16), uint16(seq), 0, 0, headerAndRST, strayWindow, 0, 0})
	sum := uint32(unix.IPPROTO_TCP + len(tcp))
	for word := range slices.Chunk(slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice(), tcp), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(tcp[checksumAt:], ^uint16(sum))
	return tcp
}
