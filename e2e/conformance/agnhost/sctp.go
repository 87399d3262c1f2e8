package main

import (
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/ipv4"
)

// Many kernels lack SCTP. The first two packets of its handshake, on raw sockets, are all that a policy and conntrack judge.
const (
	rawSCTP             = "ip4:132"
	chunkInit, chunkAck = 1, 2
)

// A handshake is an SCTP packet with one INIT or INIT ACK chunk (RFC 9260, section 3).
type handshake struct {
	From, To        uint16
	Tag, Checksum   uint32
	Chunk, Flags    uint8
	Length          uint16
	NewTag, Window  uint32
	Outward, Inward uint16
	FirstTSN        uint32
}

func (h handshake) encode() []byte {
	h.Length, h.Window, h.Outward, h.Inward = 20, 1<<16, 1, 1
	data, _ := binary.Append(nil, binary.BigEndian, h) // a struct of numbers cannot fail
	binary.LittleEndian.PutUint32(data[8:], crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	return data
}

// decode returns the zero value for a packet that is too short.
func decode(data []byte) (h handshake) {
	_, _ = binary.Decode(data, binary.BigEndian, &h)
	return h
}

func serveSCTP(port uint16) error {
	raw, err := net.ListenPacket(rawSCTP, "0.0.0.0")
	if err != nil {
		return err
	}
	conn := ipv4.NewPacketConn(raw)
	if err := conn.SetControlMessage(ipv4.FlagDst, true); err != nil {
		return err
	}
	for data := make([]byte, 1500); ; {
		n, arrival, from, err := conn.ReadFrom(data)
		if err != nil {
			return err
		}
		if h := decode(data[:n]); h.Chunk == chunkInit && h.To == port {
			answer := handshake{From: port, To: h.From, Tag: h.NewTag, Chunk: chunkAck, NewTag: rand.Uint32() | 1}
			_, _ = conn.WriteTo(answer.encode(), &ipv4.ControlMessage{Src: arrival.Dst}, from)
		}
	}
}

func connectSCTP(address string, timeout time.Duration) error {
	server, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	conn, err := net.DialIP(rawSCTP, nil, &net.IPAddr{IP: server.Addr().AsSlice()})
	if err != nil {
		return err
	}
	request := handshake{From: 32768 + rand.N[uint16](28000), To: server.Port(), Chunk: chunkInit, NewTag: rand.Uint32() | 1}
	_ = conn.SetDeadline(time.Now().Add(timeout))
	_, err = conn.Write(request.encode())
	for data := make([]byte, 1500); err == nil; {
		var n int
		n, _, err = conn.ReadFrom(data)
		if h := decode(data[:n]); h.Chunk == chunkAck && h.Tag == request.NewTag {
			return nil
		}
	}
	return err
}
