package canary

import (
	"net/netip"
	"slices"
	"time"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/layout"
)

const (
	// A control goes ahead of each probe. No host would forward it, and it is caught on arrival. So
	// it shows that the probe will be caught too, which one that conntrack passes over would not be.
	controlTTL, probeTTL = 1, 2
	// destinationPort is the one that hosts are likeliest to allow.
	destinationPort = 443
	// lateAfter is for a kernel that hands the packets to another processor. Mostly they are counted at once.
	lateAfter = 100 * time.Millisecond
)

// fate is what became of a way's probe.
type fate int

const (
	// unsent: it has no route, or its control was not caught.
	unsent fate = iota
	lost
	passed
)

// sender sends probes out of the rig's link.
type sender struct {
	link   int
	socket *packet.Socket
	rules  *nft.Conn
	counts map[string]uint64
}

// try returns each way's fate.
func (s sender) try(ways []way) (fates []fate, err error) {
	fates = make([]fate, len(ways))
	var going []int
	for slot, w := range ways {
		if w.noRoute == nil {
			going = append(going, slot)
		}
	}
	if s.counts, err = s.rules.Packets(tableID); err != nil {
		return fates, err
	}
	for _, ttl := range []byte{controlTTL, probeTTL} {
		for _, slot := range going {
			s.send(ways[slot], slot, ttl)
		}
		if going, err = s.caught(going); err != nil {
			return fates, err
		}
		for _, slot := range going {
			fates[slot]++
		}
	}
	return fates, nil
}

// send reports nothing: a packet that cannot be sent is not caught.
func (s *sender) send(w way, slot int, ttl byte) {
	f := inet.FamilyOf(w.to)
	from, to := netip.AddrPortFrom(w.from, layout.ProbePort), netip.AddrPortFrom(w.to, destinationPort)
	syn := packet.SYN(from, to, firstSequence+uint32(slot), ttl)
	_ = s.socket.Send(s.link, f.EtherType(), packet.Frame(tc.SourceFor(w.in.Index), w.in.MAC, f, syn))
}

// caught returns those of the slots whose counter has grown.
func (s *sender) caught(sent []int) (grown []int, err error) {
	before := s.counts
	for _, wait := range []time.Duration{0, lateAfter} {
		if len(grown) == len(sent) {
			break
		}
		time.Sleep(wait)
		if s.counts, err = s.rules.Packets(tableID); err != nil {
			return nil, err
		}
		grown = slices.DeleteFunc(slices.Clone(sent), func(slot int) bool { return s.counts[counter(slot)] <= before[counter(slot)] })
	}
	return grown, nil
}
