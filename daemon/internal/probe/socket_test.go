package probe

import (
	"net/netip"
	"testing"

	"k3snet.io/k3snet/internal/inet"
)

// Peers that run other versions read these bytes.
func TestProbesOnTheWire(t *testing.T) {
	const token, body = 0x0102030405060708, "k3\x07\x08k3snd\x01\x02\x03\x04\x05\x06\x07\x08\x00\x00"
	for from, want := range map[netip.Addr]string{
		netip.MustParseAddr("192.0.2.1"): "\x08\x00\x2f\x12" + body,
		netip.MustParseAddr("fd00::1"):   "\x80\x00\x00\x00" + body,
	} {
		f := inet.FamilyOf(from)
		b := encodeProbe(f, smallest(f)+2, kindDirect, token)
		if string(b) != want {
			t.Errorf("%s: got %q, want %q", f, b, want)
		}
		for typ, reply := range map[byte]bool{echoRequest[f]: false, echoReply[f]: true} {
			b[0] = typ
			if got, ok := decodeEcho(from, b); !ok || got != (echo{from, reply, kindDirect, token}) {
				t.Errorf("%s: got %+v, %t", f, got, ok)
			}
		}
		for size := range icmpHeader + payloadSize {
			if got, ok := decodeEcho(from, b[:size]); ok {
				t.Errorf("%s: %d bytes read as %+v", f, size, got)
			}
		}
	}
}
