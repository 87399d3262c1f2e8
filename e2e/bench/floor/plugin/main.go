// Command plugin is the benchmark's limit for ADD and DEL: the least that a CNI
// plugin in Go can do. It checks nothing and keeps no state, so two pods may
// get one address.
package main

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func main() {
	id := os.Getenv("CNI_CONTAINERID")
	host := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerTxQLen: -1}
	host.Name = fmt.Sprintf("veth%.11s", id)
	var err error
	switch {
	case len(os.Args) > 1:
		err = netlink.LinkDel(host)
	case os.Getenv("CNI_COMMAND") == "ADD":
		err = add(host, id)
	default:
		err = del()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func add(host *netlink.Veth, id string) error {
	var conf struct {
		Bridge int
		Dual   bool
	}
	number, err1 := hex.DecodeString(id)
	ns, err2 := unix.Open(os.Getenv("CNI_NETNS"), unix.O_RDONLY, 0)
	if err := errors.Join(err1, err2, json.NewDecoder(os.Stdin).Decode(&conf)); err != nil {
		return err
	}
	host.MasterIndex, host.Flags, host.PeerNamespace = conf.Bridge, net.FlagUp, netlink.NsFd(ns)
	if err := netlink.LinkAdd(host); err != nil {
		return err
	}
	runtime.LockOSThread()
	if err := unix.Setns(ns, unix.CLONE_NEWNET); err != nil {
		return err
	}
	pod, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	addr := &net.IPNet{IP: net.IP{10, 250, number[0] | 1, number[1] &^ 1}, Mask: net.CIDRMask(16, 32)}
	fmt.Printf(`{"cniVersion": "1.1.0", "ips": [{"address": %q}]}`, addr)
	err = errors.Join(netlink.LinkSetUp(pod), netlink.AddrAdd(pod, &netlink.Addr{IPNet: addr}),
		netlink.RouteAdd(&netlink.Route{Gw: net.IP{10, 250, 0, 1}}))
	if err != nil || !conf.Dual {
		return err
	}
	gateway := net.ParseIP("fd00:250::1")
	addr = &net.IPNet{IP: append(gateway[:8:8], number[:8]...), Mask: net.CIDRMask(64, 128)}
	return errors.Join(netlink.AddrAdd(pod, &netlink.Addr{IPNet: addr, Flags: unix.IFA_F_NODAD}),
		netlink.RouteAdd(&netlink.Route{Gw: gateway}))
}

// del returns once the link is gone, and leaves the kernel's long wait to a child.
func del() error {
	events, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK)
	if err != nil {
		return err
	}
	if err := errors.Join(events.SetReceiveTimeout(&unix.Timeval{Sec: 10}), exec.Command("/proc/self/exe", "delete").Start()); err != nil {
		return err
	}
	name := fmt.Sprintf("veth%.11s", os.Getenv("CNI_CONTAINERID"))
	for {
		messages, _, err := events.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			if _, err := netlink.LinkByName(name); err != nil {
				return nil //nolint:nilerr // it is gone
			}
		} else if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Type != unix.RTM_DELLINK || m.Data[0] != unix.AF_UNSPEC {
				continue
			}
			if link, err := netlink.LinkDeserialize(nil, m.Data); err != nil || link.Attrs().Name == name {
				return err
			}
		}
	}
}
