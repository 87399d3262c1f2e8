package rulewalk

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
)

func TestRulesThatCannotBeReadAreToldOf(t *testing.T) {
	kerneltest.Isolate(t)
	kerneltest.Sh(t, "nft 'table inet own { chain in { type filter hook input priority 0; ct state untracked drop; }; }'")
	tracked := Packet{In: &Link{Name: "a"}, Dst: netip.MustParseAddr("192.0.2.1"), Protocol: unix.IPPROTO_UDP, Port: 8472}
	untracked := tracked
	untracked.Untracked = true
	conn := &nft.Conn{}
	defer conn.Close()
	host := ReadHost(t.Context(), conn)
	if drops := host.Tables[0].Contrast(untracked, tracked); len(drops) != 1 || host.Err() != nil {
		t.Fatalf("got %v, %v", drops, host.Err())
	}

	host = ReadHost(t.Context(), conn)
	// The thread ends with the test.
	var none [2]unix.CapUserData
	kerneltest.Must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]))
	if drops := host.Tables[0].Follow(untracked); len(drops) > 0 || host.Err() == nil {
		t.Errorf("with no right to read a chain: got %v, %v", drops, host.Err())
	}
	if err := ReadHost(t.Context(), conn).Err(); !errors.Is(err, unix.EPERM) {
		t.Errorf("with no right to list the tables: got %v", err)
	}
}
