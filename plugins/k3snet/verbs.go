package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/pods"
)

// parse reads all that ADD and CHECK are given.
func (c *call) parse() (cfg config, req pods.Request, previous *result, err error) {
	cfg, err = c.parseConfig()
	if err != nil {
		return cfg, req, nil, err
	}
	req, err = c.request(cfg)
	if err != nil {
		return cfg, req, nil, err
	}
	previous, err = c.previous()
	return cfg, req, previous, err
}

// nameNetNS makes an error name the variable at fault, as the specification asks.
func nameNetNS(err error) error {
	if errors.Is(err, pods.ErrNetNS) {
		return fmt.Errorf("CNI_NETNS: %w", err)
	}
	return err
}

func add(c *call) (any, error) {
	cfg, req, out, err := c.parse()
	if err != nil {
		return nil, err
	}
	var dns types.DNS
	if err := c.conf.get("dns", &dns); err != nil {
		return nil, err
	}
	resolver, err := readResolvConf(cfg.resolvConf)
	if err != nil {
		return nil, err
	}
	network, err := cfg.network(cfg.wait)
	if err != nil {
		return nil, err
	}
	made, err := network.Attach(req)
	if err != nil {
		return nil, nameNetNS(err)
	}
	c.addInterface(out, made.Bridge, "")
	c.addInterface(out, made.Host, "")
	c.addInterface(out, made.Pod, req.NetNS)
	for _, a := range made.Addresses {
		out.addAddress(a)
	}
	out.Routes = append(out.Routes, made.Listed...)
	// The last that says anything holds.
	for _, d := range []types.DNS{made.DNS, resolver, dns} {
		if !d.IsEmpty() {
			out.DNS = d
		}
	}
	for _, p := range req.HostPorts {
		sameFamily := func(a pods.Address) bool { return a.Prefix.Addr().Is4() == p.HostIP.Is4() }
		if p.HostIP.IsValid() && !slices.ContainsFunc(made.Addresses, sameFamily) {
			c.leaveOut(p, "the pod has no address of that family")
		}
	}
	return c.output(out)
}

func (c *call) leaveOut(p pods.HostPort, why string) {
	_, _ = fmt.Fprintf(c.stderr, "k3snet: host port %s is left out: %s\n", p, why)
}

// anyNetwork is for the verbs that clean up, which no fault in the settings and
// no absent daemon may stop.
func (c *call) anyNetwork() (pods.Network, error) {
	cfg, err := c.parseConfig()
	if cfg.Name == "" {
		return pods.Network{}, err
	}
	network, _ := cfg.network(0)
	return network, nil
}

func del(c *call) (any, error) {
	network, err := c.anyNetwork()
	if err != nil {
		return nil, err
	}
	return nil, network.Detach(c.attachment())
}

func check(c *call) (any, error) {
	cfg, req, previous, err := c.parse()
	if err != nil {
		return nil, err
	}
	// A pod can be sound while the daemon is away.
	network, err := cfg.network(0)
	if err != nil && codeOf(err) != types.ErrTryAgainLater {
		return nil, err
	}
	want := previous.about(req.IfName)
	if cfg.StandIn {
		want.Routes = previous.destinations()
	}
	faults, err := network.Check(req, want)
	if len(faults) > 0 {
		return nil, failf(codeDiffers, "%s", strings.Join(faults, "; "))
	}
	return nil, nameNetNS(err)
}

func collect(c *call) (any, error) {
	network, err := c.anyNetwork()
	if err != nil {
		return nil, err
	}
	// Only [] says that nothing is valid. CRI-O sends null to each network that it
	// does not call itself, such as ours behind Multus.
	var valid []pods.Attachment
	for _, key := range []string{"cni.dev/valid-attachments", "cni.dev/attachments"} {
		var list []pods.Attachment
		if err := c.conf.get(key, &list); err != nil {
			return nil, err
		}
		if slices.ContainsFunc(list, func(a pods.Attachment) bool { return a.ContainerID == "" || a.IfName == "" }) {
			return nil, failf(types.ErrInvalidNetworkConfig, "%s: each attachment needs a containerID and an ifname", key)
		}
		if list != nil {
			valid = append(append([]pods.Attachment{}, valid...), list...)
		}
	}
	return nil, network.Collect(valid)
}

func status(c *call) (any, error) {
	cfg, err := c.parseConfig()
	if !cfg.Standalone && hasServed() {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// A runtime sends ipRanges only with a pod.
	lacksRanges := !cfg.Standalone || cfg.hostLocal && len(cfg.Pools) == 0
	var capabilities struct{ IPRanges bool }
	if c.conf.get("capabilities", &capabilities) == nil && capabilities.IPRanges && lacksRanges {
		return nil, nil
	}
	network, err := cfg.network(0)
	if err == nil {
		err = network.Status()
	}
	if err != nil && codeOf(err) != codeLimited {
		return nil, failf(codeUnavailable, "%v", err)
	}
	return nil, err
}

// hasServed reports whether the daemon has opened the node since it started. From
// then on only ADD may fail: a failed STATUS makes the node NotReady, and its
// healthy pods are evicted.
func hasServed() bool {
	if node, _ := pods.ReadSettings(); node.Ready || node.WasReady {
		return true
	}
	running, _ := pods.List()
	return len(running) > 0
}

func addLoopback(c *call) (any, error) {
	netns := c.getenv("CNI_NETNS")
	out, err := c.previous()
	if err != nil {
		return nil, err
	}
	if err := pods.SetLoopback(netns, true); err != nil {
		return nil, nameNetNS(err)
	}
	// Later in a chain, lo would pass for the pod's address.
	if len(out.Interfaces)+len(out.IPs) > 0 {
		return c.output(out)
	}
	_, addresses, err := pods.Loopback(netns)
	if err != nil {
		return nil, err
	}
	c.addInterface(out, pods.Interface{Name: "lo", MAC: make(net.HardwareAddr, 6)}, netns)
	for _, a := range addresses {
		out.addAddress(pods.Address{Prefix: a})
	}
	return c.output(out)
}

func delLoopback(c *call) (any, error) {
	if err := pods.SetLoopback(c.getenv("CNI_NETNS"), false); !errors.Is(err, pods.ErrNetNS) {
		return nil, err
	}
	return nil, nil
}

func checkLoopback(c *call) (any, error) {
	up, _, err := pods.Loopback(c.getenv("CNI_NETNS"))
	if up {
		return nil, nil
	}
	return nil, cmp.Or(nameNetNS(err), failf(codeDiffers, "the pod's lo is down"))
}

func succeed(*call) (any, error) { return nil, nil }
