package tables

import (
	"encoding/binary"
	"iter"
	"net/netip"

	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/pods/fence"
)

var (
	suffix   = [2]string{"4", "6"}
	mapNames = [...]string{"nets", "pods", "rows", "rest", "port", "block", "protocol", "otherwise"}
)

func setName(m compile.Map, d spec.Direction, f inet.Family) string {
	switch m {
	case compile.Nets, compile.Pods:
		return mapNames[m] + suffix[f]
	case compile.Rows, compile.Rest:
		return d.String() + "_" + mapNames[m] + suffix[f]
	}
	return mapNames[m]
}

func verdictSets() (sets []nft.Set) {
	add := func(name string, key ...nft.Type) {
		s := nft.Set{Name: name, Key: key[0], Value: nft.PriorityType}
		if len(key) > 1 {
			s.Key = nft.ConcatType(key...)
		}
		sets = append(sets, s)
	}
	for _, f := range inet.Families {
		address := nft.AddressType(f)
		sets = append(sets, nft.Set{Name: fence.Free[f], Key: address},
			nft.Set{Name: setName(compile.Nets, 0, f), Key: address, Value: nft.PriorityType, Interval: true})
		add(fence.Judged[f], address)
		add(setName(compile.Pods, 0, f), address)
		for _, d := range []spec.Direction{spec.Ingress, spec.Egress} {
			add(setName(compile.Rows, d, f), address, nft.PriorityType)
			add(setName(compile.Rest, d, f), address)
		}
	}
	add(setName(compile.Port, 0, 0), nft.PortType, nft.ProtocolType, nft.PriorityType)
	add(setName(compile.Block, 0, 0), nft.PortType, nft.ProtocolType, nft.PriorityType)
	add(setName(compile.Protocol, 0, 0), nft.ProtocolType, nft.PriorityType)
	add(setName(compile.Otherwise, 0, 0), nft.PriorityType)
	return sets
}

func encode(e compile.Entry) (set string, element nft.Element) {
	address, number, protocol := e.Addr.AsSlice(), nft.Word(e.Number), []byte{byte(e.Protocol)}
	element.Value = string(nft.Word(e.Value))
	switch e.Map {
	case compile.Nets:
		element.Key, element.Last = string(address), string(e.Last.AsSlice())
	case compile.Pods, compile.Rest:
		element.Key = string(address)
	case compile.Rows:
		element.Key = nft.Concat(address, number)
	case compile.Port, compile.Block:
		element.Key = nft.Concat(nft.Port(e.Port), protocol, number)
	case compile.Protocol:
		element.Key = nft.Concat(protocol, number)
	case compile.Otherwise:
		element.Key = string(number)
	}
	return setName(e.Map, e.Direction, inet.FamilyOf(e.Addr)), element
}

// Encode returns the entries as the kernel holds them.
func Encode(entries iter.Seq[compile.Entry]) fence.Content {
	content := fence.Content{}
	for e := range entries {
		content.Add(encode(e))
	}
	return content
}

// AddJudged adds a local address with its class.
func AddJudged(to fence.Content, a netip.Addr, class uint32) {
	to.Add(fence.Judged[inet.FamilyOf(a)], nft.Element{Key: string(a.AsSlice()), Value: string(nft.Word(class))})
}

// Follow reads the few elements that a new connection meets at a local address, and returns what the rules would do with it.
func Follow(conn *nft.Conn, own netip.Addr, d spec.Direction, peer netip.Addr, port verdict.Port) (allowed bool, err error) {
	get := func(set, key string) (value uint32, found bool) {
		var e nft.Element
		if err == nil {
			e, found, err = conn.Element(fence.Verdicts, set, key)
		}
		if len(e.Value) == 4 {
			value = binary.NativeEndian.Uint32([]byte(e.Value))
		}
		return value, found
	}
	// first returns zero, which is in no map, if there is none.
	first := func(keys ...compile.Entry) uint32 {
		for _, key := range keys {
			set, e := encode(key)
			if value, found := get(set, e.Key); found {
				return value
			}
		}
		return 0
	}
	if exists, err := conn.Exists(fence.Verdicts); !exists {
		return true, err
	}
	f := inet.FamilyOf(own)
	if _, free := get(fence.Free[f], string(own.AsSlice())); free {
		return true, nil
	}
	if _, judged := get(fence.Judged[f], string(own.AsSlice())); !judged {
		return false, err
	}
	class, local := get(fence.Judged[f], string(peer.AsSlice()))
	if !local {
		class = first(compile.Entry{Map: compile.Pods, Addr: peer}, compile.Entry{Map: compile.Nets, Addr: peer})
	}
	table := first(compile.Entry{Map: compile.Rows, Direction: d, Addr: own, Number: class}, compile.Entry{Map: compile.Rest, Direction: d, Addr: own})
	outcome := first(
		compile.Entry{Map: compile.Port, Number: table, Protocol: port.Protocol, Port: port.Number},
		compile.Entry{Map: compile.Block, Number: table, Protocol: port.Protocol, Port: port.Number & compile.BlockMask},
		compile.Entry{Map: compile.Protocol, Number: table, Protocol: port.Protocol},
		compile.Entry{Map: compile.Otherwise, Number: table})
	return table == compile.Allow || outcome == compile.Allow, err
}
