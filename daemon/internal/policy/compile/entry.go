// Package compile turns policies into the entries of a fixed set of maps, so that a packet costs the same whatever their number:
//
//	class   = Pods[peer], or else Nets[peer]
//	table   = Rows[local pod, class], or else Rest[local pod]
//	verdict = Port[table, protocol, port], or else Block, Protocol and Otherwise
//
// A class is the peers that no rule of a local pod tells apart. A table is the finished verdict for every protocol and port.
// The package is pure. It keeps its work, so that a remote pod's change mostly costs one entry.
package compile

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Map is one of the kernel's maps. Those with an address in their key exist once for each family.
type Map uint8

// The maps, and the fields of an Entry that are their key.
const (
	Nets      Map = iota // Addr to Last
	Pods                 // Addr
	Rows                 // Direction, Addr, Number
	Rest                 // Direction, Addr
	Port                 // Number, Protocol, Port
	Block                // Number, Protocol, Port & BlockMask
	Protocol             // Number, Protocol
	Otherwise            // Number
)

// BlockMask leaves the first port of a block.
const BlockMask = 0xff00

// Allow and Deny are the values of the last four maps. They are also the numbers of the two tables that have no entries.
// They read the same in either byte order, since nft lists a map's values with their bytes reversed.
const (
	Allow uint32 = 0x00_01_01_00
	Deny  uint32 = 0x00_02_02_00
)

// Entry is a key of a map, and its value.
type Entry struct {
	Addr, Last netip.Addr
	Number     uint32
	Value      uint32
	Port       uint16
	Protocol   spec.Protocol
	Direction  spec.Direction
	Map        Map
}

// digest stands for a longer description.
type digest [16]byte

func digestOf(description []byte) digest {
	sum := sha256.Sum256(description)
	return digest(sum[:])
}

// numbers names classes and tables after their digest. So a number keeps its meaning for a packet that is being judged during
// a change, and a daemon that starts again finds nothing to write.
type numbers map[uint32]bool

func (taken numbers) take(d digest) uint32 {
	n := binary.BigEndian.Uint32(d[:])
	// Below are Allow, Deny, and the priorities that packets come with.
	for taken[n] || n < 1<<24 {
		n += 1<<24 + 1
	}
	taken[n] = true
	return n
}
