package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Capture records the frames that cross a link, in both directions.
type Capture struct {
	host   *Host
	fd     int
	stop   atomic.Bool
	done   chan struct{}
	frames Frames
	drops  uint32
}

// Frames are link-level packets.
type Frames [][]byte

// Containing returns the frames that hold text, such as Marker.
func (fs Frames) Containing(text string) Frames {
	return slices.DeleteFunc(slices.Clone(fs), func(f []byte) bool { return !bytes.Contains(f, []byte(text)) })
}

// UDP returns the Ethernet frames that carry UDP from or to a port.
func (fs Frames) UDP(port int) Frames {
	return slices.DeleteFunc(slices.Clone(fs), func(f []byte) bool {
		var udp []byte
		switch {
		case len(f) >= 42 && binary.BigEndian.Uint16(f[12:]) == unix.ETH_P_IP && f[23] == unix.IPPROTO_UDP:
			udp = f[34:]
		case len(f) >= 62 && binary.BigEndian.Uint16(f[12:]) == unix.ETH_P_IPV6 && f[20] == unix.IPPROTO_UDP:
			udp = f[54:]
		default:
			return true
		}
		return int(binary.BigEndian.Uint16(udp)) != port && int(binary.BigEndian.Uint16(udp[2:])) != port
	})
}

// Capture starts recording on a link.
func (h *Host) Capture(name string) *Capture {
	h.Lab.T.Helper()
	c := &Capture{host: h, done: make(chan struct{})}
	h.Must(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		if c.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		return errors.Join(
			unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256<<20),
			unix.SetsockoptTimeval(c.fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Usec: 50_000}),
			unix.Bind(c.fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link.Attrs().Index}))
	})
	go c.record()
	h.own(c)
	return c
}

func (c *Capture) record() {
	defer close(c.done)
	data := make([]byte, 1<<18)
	for {
		flags := 0
		if c.stop.Load() {
			flags = unix.MSG_DONTWAIT
		}
		n, _, err := unix.Recvfrom(c.fd, data, flags)
		if err == nil {
			c.frames = append(c.frames, bytes.Clone(data[:n]))
		} else if flags != 0 {
			break
		}
	}
	if stats, err := unix.GetsockoptTpacketStats(c.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
		c.drops = stats.Drops
	}
	_ = unix.Close(c.fd)
}

// Close ends the recording.
func (c *Capture) Close() error {
	c.stop.Store(true)
	<-c.done
	return nil
}

// Stop ends the recording and returns it. One with gaps ends the test.
func (c *Capture) Stop() Frames {
	c.host.Lab.T.Helper()
	if _ = c.Close(); c.drops > 0 {
		c.host.Lab.T.Fatalf("%s: the capture missed %d frames", c.host.Name, c.drops)
	}
	return c.frames
}
