package bridge

import (
	"net/netip"
	"testing"
)

// Running pods are found by these, across upgrades, so they must never change.
func TestDerivedNames(t *testing.T) {
	veth := VethName("p1", "eth0")
	for got, want := range map[string]string{
		veth:          "veth2c32365a792",
		IFBName(veth): "k3sb2c32365a792",
		DeriveMAC(netip.MustParseAddr("10.42.1.2")).String():            "0e:6b:0a:2a:01:02",
		linkLocal(DeriveMAC(netip.MustParseAddr("10.42.1.1"))).String(): "fe80::c6b:aff:fe2a:101/64",
		Tag{"cni0", "eth0", "p1"}.alias():                               "k3snet:cni0:eth0:p1",
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if !IsPodName(veth) || IsPodName("veth2c32365a") || IsPodName("veth2c32x65a792") {
		t.Error("IsPodName must tell our veths from those of the bridge plugin")
	}
}
