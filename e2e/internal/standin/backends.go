package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

func hostGateway(f family) backend {
	route := func(l lease) *netlink.Route {
		return &netlink.Route{Dst: ipNet(l.subnet), Gw: l.public.AsSlice(), LinkIndex: f.uplink.Attrs().Index}
	}
	return backend{
		data: "null",
		add: func(l lease) error {
			// Any route with this next hop satisfies flannel, whoever owns it.
			want := route(l)
			have, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, want, netlink.RT_FILTER_DST)
			if err != nil || len(have) > 0 && have[0].Gw.Equal(want.Gw) {
				return err
			}
			return netlink.RouteReplace(want)
		},
		remove: func(l lease) error { return netlink.RouteDel(route(l)) },
	}
}

func vxlan(conf netConf, f family, published string) (backend, error) {
	// flannel cuts its own MAC out of the text, so only one spelling keeps it.
	_, text, _ := strings.Cut(published, `:"`)
	mac, err := net.ParseMAC(strings.TrimSuffix(text, `"}`))
	if err != nil {
		mac = make(net.HardwareAddr, 6)
		_, _ = rand.Read(mac)
		mac[0] = mac[0]&0xfc | 2
	}
	want := &netlink.Vxlan{
		LinkAttrs: netlink.LinkAttrs{
			Name:         fmt.Sprintf("flannel%s.%d", f.pick("", "-v6"), conf.Backend.VNI),
			HardwareAddr: mac,
			MTU:          f.mtu - 50,
		},
		VxlanId:      conf.Backend.VNI,
		VtepDevIndex: f.uplink.Attrs().Index,
		SrcAddr:      f.public.AsSlice(),
		Port:         conf.Backend.Port,
	}
	if err := netlink.LinkAdd(want); err != nil && !errors.Is(err, syscall.EEXIST) {
		return backend{}, err
	}
	link, err := raise(want.Name, f)
	if err != nil {
		return backend{}, err
	}
	index := link.Attrs().Index
	program := func(neigh func(*netlink.Neigh) error, route func(*netlink.Route) error) func(lease) error {
		return func(l lease) error {
			if r, err := netlink.RouteGet(l.public.AsSlice()); conf.Backend.DirectRouting && err == nil && r[0].Gw == nil {
				return route(&netlink.Route{Dst: ipNet(l.subnet), Gw: l.public.AsSlice()})
			}
			var data struct{ VtepMAC string }
			if err := json.Unmarshal([]byte(l.data), &data); err != nil {
				return err
			}
			mac, err := net.ParseMAC(data.VtepMAC)
			if err != nil {
				return err
			}
			hop := l.subnet.Addr().AsSlice()
			return errors.Join(
				neigh(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, Type: syscall.RTN_UNICAST, IP: hop, HardwareAddr: mac}),
				neigh(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, Family: syscall.AF_BRIDGE, Flags: netlink.NTF_SELF, IP: l.public.AsSlice(), HardwareAddr: mac}),
				route(&netlink.Route{LinkIndex: index, Dst: ipNet(l.subnet), Gw: hop, Flags: syscall.RTNH_F_ONLINK}),
			)
		}
	}
	return backend{
		data:     fmt.Sprintf(`{"VNI":%d,"VtepMAC":"%s"}`, conf.Backend.VNI, link.Attrs().HardwareAddr),
		overhead: 50,
		add:      program(netlink.NeighSet, netlink.RouteReplace),
		remove:   program(netlink.NeighDel, netlink.RouteDel),
	}, nil
}

// raise gives a tunnel its address and sets it up.
func raise(name string, f family) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return nil, err
	}
	own := f.subnet.Addr()
	err = netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(own, own.BitLen()))})
	if err != nil && !errors.Is(err, syscall.EEXIST) {
		return nil, err
	}
	return link, netlink.LinkSetUp(link)
}

// wireGuard plays mode "separate" in user space, so that it needs no kernel
// module. The device goes with the process, as flannel's does.
func wireGuard(f family) (backend, error) {
	key, err := wireGuardKey()
	if err != nil {
		return backend{}, err
	}
	name, port := f.pick("flannel-wg", "flannel-wg-v6"), f.pick("51820", "51821")
	if old, err := netlink.LinkByName(name); err == nil {
		if err := netlink.LinkDel(old); err != nil {
			return backend{}, err
		}
	}
	t, err := tun.CreateTUN(name, f.mtu-80)
	if err != nil {
		return backend{}, err
	}
	dev := device.NewDevice(t, conn.NewDefaultBind(), device.NewLogger(device.LogLevelError, name+" "))
	if err := dev.IpcSet(fmt.Sprintf("private_key=%x\nlisten_port=%s\n", key[:], port)); err != nil {
		return backend{}, err
	}
	link, err := raise(name, f)
	if err != nil {
		return backend{}, err
	}
	if err := errors.Join(dev.Up(), netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Scope: netlink.SCOPE_LINK, Dst: ipNet(f.network)})); err != nil {
		return backend{}, err
	}
	program := func(remove bool) func(lease) error {
		return func(l lease) error {
			var data struct {
				PublicKey string
				Port      uint16
			}
			if err := json.Unmarshal([]byte(l.data), &data); err != nil {
				return err
			}
			peer, err := wgtypes.ParseKey(data.PublicKey)
			if err != nil {
				return err
			}
			if remove {
				return dev.IpcSet(fmt.Sprintf("public_key=%x\nremove=true\n", peer[:]))
			}
			return dev.IpcSet(fmt.Sprintf("public_key=%x\nendpoint=%s\nreplace_allowed_ips=true\nallowed_ip=%s\n",
				peer[:], netip.AddrPortFrom(l.public, data.Port), l.subnet))
		}
	}
	return backend{
		data:     fmt.Sprintf(`{"PublicKey":"%s","Port":%s}`, key.PublicKey(), port),
		overhead: 80,
		add:      program(false),
		remove:   program(true),
	}, nil
}

func wireGuardKey() (wgtypes.Key, error) {
	const path = "/run/flannel/wgkey"
	if text, err := os.ReadFile(path); err == nil {
		return wgtypes.ParseKey(string(text))
	}
	key, err := wgtypes.GeneratePrivateKey()
	return key, errors.Join(err, os.MkdirAll("/run/flannel", 0o755), os.WriteFile(path, []byte(key.String()), 0o400))
}
