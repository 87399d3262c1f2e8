package compile

import (
	"encoding/binary"
	"slices"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

const ports, blockSize = 1 << 16, 1 << 8

// A table has the verdict for every protocol and port.
type table struct {
	number uint32
	// other is the verdict for protocols with no ports.
	other bool
	// flips has for each of verdict.Protocols the ports at which the verdict changes, from other before port 0.
	flips [len(verdict.Protocols)][]uint16
}

// makeTable asks for a verdict at each port where some rule begins or ends.
func makeTable(steps []verdict.Step, peer []verdict.Match, names verdict.Names) (t table) {
	decide := func(port verdict.Port) bool {
		allowed, _ := verdict.Decide(steps, func(i int) verdict.Match { return min(peer[i], verdict.MatchPort(steps[i].Rule, port, names)) })
		return allowed
	}
	t.other = decide(verdict.Port{})
	for i, protocol := range verdict.Protocols {
		edges := []uint16{0}
		for _, n := range names.Ports {
			edges = append(edges, n.Number, n.Number+1)
		}
		for _, s := range steps {
			for _, p := range s.Ports {
				if p.Protocol == protocol {
					edges = append(edges, p.First, p.Last+1)
				}
			}
		}
		slices.Sort(edges)
		allowed := t.other
		for _, edge := range slices.Compact(edges) {
			if decide(verdict.Port{Protocol: protocol, Number: edge}) != allowed {
				t.flips[i], allowed = append(t.flips[i], edge), !allowed
			}
		}
	}
	return t
}

// intern returns the one table that equals t.
func (c *Compiler) intern(t table) *table {
	description := binary.BigEndian.AppendUint32(nil, valueOf(t.other))
	count := 0
	for _, flips := range t.flips {
		description = binary.BigEndian.AppendUint32(description, uint32(len(flips)))
		description, _ = binary.Append(description, binary.BigEndian, flips)
		count += len(flips)
	}
	if known := c.tables[string(description)]; known != nil {
		return known
	}
	t.number = valueOf(t.other)
	if count > 0 {
		t.number = c.numbers.take(digestOf(description))
	}
	c.tables[string(description)] = &t
	return &t
}

func valueOf(allowed bool) uint32 {
	if allowed {
		return Allow
	}
	return Deny
}

func (t *table) allows(port verdict.Port) bool {
	i := slices.Index(verdict.Protocols[:], port.Protocol)
	if i < 0 {
		return t.other
	}
	before, at := slices.BinarySearch(t.flips[i], port.Number)
	return t.other != (at != (before%2 == 1))
}

// count returns how many ports are allowed, from first up to end.
func (t *table) count(protocol, first, end int) (n int) {
	allowed, from := t.other, 0
	for _, flip := range t.flips[protocol] {
		if allowed {
			n += max(0, min(int(flip), end)-max(from, first))
		}
		allowed, from = !allowed, int(flip)
	}
	if allowed {
		n += max(0, end-max(from, first))
	}
	return n
}

// entries stores at each level the commoner verdict, where it differs from the level above. So ranges need no intervals in
// a concatenation, which came with Linux 5.6.
func (t *table) entries(to []Entry) []Entry {
	if t.number == Allow || t.number == Deny {
		return to
	}
	if t.other {
		to = append(to, Entry{Map: Otherwise, Number: t.number, Value: Allow})
	}
	for i, protocol := range verdict.Protocols {
		usual := t.count(i, 0, ports) > ports/2
		if usual != t.other {
			to = append(to, Entry{Map: Protocol, Number: t.number, Protocol: protocol, Value: valueOf(usual)})
		}
		for first := 0; first < ports && len(t.flips[i]) > 0; first += blockSize {
			to = t.blockEntries(to, protocol, first, t.count(i, first, first+blockSize), usual)
		}
	}
	return to
}

func (t *table) blockEntries(to []Entry, protocol spec.Protocol, first, allowed int, usual bool) []Entry {
	mostly := allowed > blockSize/2
	if mostly != usual {
		to = append(to, Entry{Map: Block, Number: t.number, Protocol: protocol, Port: uint16(first), Value: valueOf(mostly)})
	}
	for n := first; n < first+blockSize && allowed%blockSize != 0; n++ {
		if t.allows(verdict.Port{Protocol: protocol, Number: uint16(n)}) != mostly {
			to = append(to, Entry{Map: Port, Number: t.number, Protocol: protocol, Port: uint16(n), Value: valueOf(!mostly)})
		}
	}
	return to
}
