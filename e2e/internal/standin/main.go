// Command standin plays flannel in tests that have no real one. It is flanneld,
// or flannel's CNI plugin when CNI_COMMAND is set.
//
// It leaves the same kernel state, files and annotations as flannel v0.28,
// which a test compares when the real one is at hand. It shares no code with
// k3snet, so that a mistake in the wire format cannot cancel out.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"github.com/vishvananda/netlink"
)

const subnetFile = "/run/flannel/subnet.env"

type netConf struct {
	Network, IPv6Network netip.Prefix
	EnableIPv4           bool
	EnableIPv6           bool
	EnableNFTables       bool
	Backend              struct {
		Type          string
		VNI, Port     int
		MTU           int
		DirectRouting bool
	}
}

// family is this node's part in one IP family.
type family struct {
	v6              bool
	network, subnet netip.Prefix
	public          netip.Addr
	uplink          netlink.Link
	mtu             int
}

func (f family) pick(v4, v6 string) string {
	if f.v6 {
		return v6
	}
	return v4
}

func (f family) addressKey() string { return prefix + f.pick("public-ip", "public-ipv6") }
func (f family) dataKey() string    { return prefix + f.pick("backend-data", "backend-v6-data") }

// lease is a peer's part in one IP family.
type lease struct {
	subnet netip.Prefix
	public netip.Addr
	data   string
}

// backend carries one family's traffic.
type backend struct {
	data     string
	overhead int
	add      func(lease) error
	remove   func(lease) error
}

func main() {
	if os.Getenv("CNI_COMMAND") != "" {
		plugin()
	} else if err := daemon(); err != nil {
		log.Fatal(err)
	}
}

func daemon() error {
	flag.Bool("kube-subnet-mgr", true, "take subnets from Nodes")
	masquerade := flag.Bool("ip-masq", false, "masquerade traffic that leaves the pod network")
	kubeconfig := flag.String("kubeconfig-file", "", "kubeconfig; empty means in-cluster")
	confPath := flag.String("net-config-path", "/etc/kube-flannel/net-conf.json", "network configuration")
	var iface string
	flag.Func("iface", "the uplink's name or address, if not the default route's; the first that exists holds", func(text string) error {
		if _, err := findUplink(iface, false); iface == "" || err != nil {
			iface = text
		}
		return nil
	})
	forward := flag.Bool("iptables-forward-rules", true, "accept pod traffic in FORWARD")
	healthPort := flag.Int("healthz-port", 0, "port of /healthz and /readyz")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()

	conf := netConf{EnableIPv4: true}
	conf.Backend.VNI, conf.Backend.Port = 1, 8472
	text, err := os.ReadFile(*confPath)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &conf); err != nil {
		return err
	}
	api, err := connect(*kubeconfig)
	if err != nil {
		return err
	}
	name := os.Getenv("NODE_NAME")
	var self node
	if err := api.do(http.MethodGet, "/api/v1/nodes/"+name, nil, &self); err != nil {
		return err
	}
	families, err := findFamilies(conf, self, iface)
	if err != nil {
		return err
	}

	annotations := map[string]string{prefix + "kube-subnet-manager": "true", prefix + "backend-type": conf.Backend.Type}
	backends := make([]backend, len(families))
	var env strings.Builder
	for i, f := range families {
		switch conf.Backend.Type {
		case "vxlan":
			backends[i], err = vxlan(conf, f, self.Metadata.Annotations[f.dataKey()])
		case "host-gw":
			backends[i] = hostGateway(f)
		case "wireguard":
			backends[i], err = wireGuard(f)
		default:
			err = fmt.Errorf("backend %q is not played", conf.Backend.Type)
		}
		if err != nil {
			return err
		}
		annotations[f.addressKey()], annotations[f.dataKey()] = f.public.String(), backends[i].data
		fmt.Fprintf(&env, "FLANNEL_%[1]sNETWORK=%[2]s\nFLANNEL_%[1]sSUBNET=%[3]s/%[4]d\n",
			f.pick("", "IPV6_"), f.network, f.subnet.Addr().Next(), f.subnet.Bits())
	}
	fmt.Fprintf(&env, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n", families[0].mtu-backends[0].overhead, *masquerade)

	if err := api.publish(name, annotations); err != nil {
		return err
	}
	for _, f := range families {
		if err := writeRules(f, conf.EnableNFTables, *masquerade, *forward); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Dir(subnetFile), 0o755); err != nil {
		return err
	}
	if err := renameio.WriteFile(subnetFile, []byte(env.String()), 0o644); err != nil {
		return err
	}
	if *healthPort != 0 {
		go func() {
			log.Fatal(http.ListenAndServe(fmt.Sprintf(":%d", *healthPort), http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
		}()
	}
	follow(ctx, api, conf.Backend.Type, families, backends)
	return nil
}

// follow programs a peer when flannel would: when it appears, and when every
// family's annotations have changed. Like flannel, it repairs nothing.
func follow(ctx context.Context, api *client, backendType string, families []family, backends []backend) {
	known := map[string][]lease{}
	for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
		var list struct{ Items []node }
		if err := api.do(http.MethodGet, "/api/v1/nodes?resourceVersion=0", nil, &list); err != nil {
			log.Print(err)
			continue
		}
		present := map[string]bool{}
		for _, n := range list.Items {
			name := n.Metadata.Name
			present[name] = true
			leases := n.leases(backendType, families)
			changed := leases != nil
			for i, old := range known[name] {
				changed = changed && old != leases[i]
			}
			if !changed {
				continue
			}
			known[name] = leases
			for i, l := range leases {
				if err := backends[i].add(l); err != nil {
					log.Printf("adding %s: %v", name, err)
				}
			}
		}
		for name, leases := range known {
			if present[name] {
				continue
			}
			delete(known, name)
			for i, l := range leases {
				if err := backends[i].remove(l); err != nil {
					log.Printf("removing %s: %v", name, err)
				}
			}
		}
	}
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
