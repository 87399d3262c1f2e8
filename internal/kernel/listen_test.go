package kernel

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestListenerReportsAnOverrunAndCarriesOn(t *testing.T) {
	kerneltest.Isolate(t)
	l, err := Listen(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_LINK)
	kerneltest.Must(t, err)
	kerneltest.Must(t, l.conn.SetReadBuffer(8<<10))
	kerneltest.Sh(t, "seq -f 'route add blackhole 10.0.%%g.0/24' 200 | ip -batch -")

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var routes, losses int
	var alias string
	err = l.Run(ctx, func(m Message) {
		if m.Header.Type == unix.RTM_NEWROUTE {
			routes++
			// This is heard only once the queue has been emptied.
			kerneltest.Sh(t, "ip link set lo up alias later%d", routes)
			return
		}
		for kind, value := range Attributes(m.Data, unix.SizeofIfInfomsg) {
			if kind == unix.IFLA_IFALIAS {
				alias = string(value)
				cancel()
			}
		}
	}, func() { losses++ })
	if err != nil || losses == 0 || routes == 0 || routes >= 200 || alias == "" {
		t.Errorf("got %d routes, %d losses, the alias %q and %v", routes, losses, alias, err)
	}
}

func TestListenRefusesAnUnknownGroup(t *testing.T) {
	kerneltest.Isolate(t)
	if _, err := Listen(unix.NETLINK_ROUTE, 1<<20); err == nil {
		t.Error("it joined a group that does not exist")
	}
}

func TestHasNetAdmin(t *testing.T) {
	kerneltest.Isolate(t) // capabilities belong to the thread
	before := HasNetAdmin()
	kerneltest.Must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
	if after := HasNetAdmin(); !before || after {
		t.Errorf("it was %v with the capability and %v without", before, after)
	}
}
