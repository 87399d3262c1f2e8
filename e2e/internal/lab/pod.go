package lab

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Pod is a network namespace that is attached through libcni, as a runtime does it.
type Pod struct {
	*Host
	Node *Node
	// Runtime may be changed before Add: Args, CapabilityArgs, IfName.
	Runtime libcni.RuntimeConf
	// Conf is the network. Nil means the first in the node's ConfDir at
	// the time of each call.
	Conf *libcni.NetworkConfigList
	// Result is that of the last successful Add.
	Result *types100.Result
	// Took is how long the last Add, Check or Del spent in libcni.
	Took time.Duration
}

// NewPod makes a sandbox with no network yet, which serves Port.
func (n *Node) NewPod(name string) *Pod {
	l := n.Lab
	l.T.Helper()
	id := make([]byte, 32)
	_, _ = rand.Read(id)
	p := &Pod{Host: l.track(&Host{Name: name, Lab: l, mnt: n.mnt, uts: n.uts}), Node: n}
	p.Runtime = libcni.RuntimeConf{
		ContainerID:    hex.EncodeToString(id),
		NetNS:          "/run/netns/cni-" + hex.EncodeToString(id[:8]),
		IfName:         "eth0",
		Args:           [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "default"}, {"K8S_POD_NAME", name}},
		CapabilityArgs: map[string]any{},
	}
	n.Must(func() (err error) {
		if p.net, err = unshare(unix.CLONE_NEWNET, "net"); err != nil {
			return err
		}
		if err := os.WriteFile(p.Runtime.NetNS, nil, 0o444); err != nil {
			return err
		}
		return mount("/proc/thread-self/ns/net", p.Runtime.NetNS, "", unix.MS_BIND, "")
	})
	p.Serve(Port)
	n.podsMu.Lock()
	defer n.podsMu.Unlock()
	n.pods = append(n.pods, p)
	return p
}

// AddPod is NewPod and an Add that must succeed.
func (n *Node) AddPod(name string) *Pod {
	n.Lab.T.Helper()
	p := n.NewPod(name)
	n.Lab.Must(p.Add())
	return p
}

// Pods returns the node's pods that were not destroyed.
func (n *Node) Pods() []*Pod {
	n.podsMu.Lock()
	defer n.podsMu.Unlock()
	return slices.Clone(n.pods)
}

// WriteConflist gives a node with no daemon the network cbr0, version 1.1.0,
// made of these plugin entries.
func (n *Node) WriteConflist(plugins ...string) {
	n.Lab.T.Helper()
	n.WriteFile("/etc/cni/net.d/05-k3snet.conflist",
		`{"name": "cbr0", "cniVersion": "1.1.0", "plugins": [`+strings.Join(plugins, ", ")+`]}`)
}

// CNI calls f on the node with its runtime's libcni and with conf, or if that
// is nil the node's first network. The plugin is libcni's direct child.
func (n *Node) CNI(conf *libcni.NetworkConfigList, f func(context.Context, *libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	defer cancel()
	return n.Do(func() error {
		if conf == nil {
			files, err := libcni.ConfFiles(n.ConfDir, []string{".conflist"})
			if err != nil || len(files) == 0 {
				return errors.Join(errors.New("no conflist in "+n.ConfDir), err)
			}
			if conf, err = libcni.NetworkConfFromFile(slices.Min(files)); err != nil {
				return err
			}
		}
		// What a plugin that succeeds says on stderr is dropped.
		return f(ctx, libcni.NewCNIConfig([]string{n.BinDir}, &invoke.DefaultExec{RawExec: &invoke.RawExec{}}), conf)
	})
}

// WithPluginUnder has each call of k3snet during f run by a command, such as "strace -o FILE".
func (n *Node) WithPluginUnder(command string, f func()) {
	n.Lab.T.Helper()
	usual := n.BinDir
	defer func() { n.BinDir = usual }()
	n.BinDir = "/opt/cni/wrapped"
	n.Lab.Must(writeFile(n.Path(n.BinDir+"/k3snet"), fmt.Appendf(nil, "#!/bin/sh\nexec %s %s/k3snet\n", command, usual), 0o755))
	f()
}

func (p *Pod) call(verb string, f func(*libcni.CNIConfig, context.Context, *libcni.NetworkConfigList, *libcni.RuntimeConf) error) error {
	err := p.Node.CNI(p.Conf, func(ctx context.Context, cni *libcni.CNIConfig, conf *libcni.NetworkConfigList) error {
		start := time.Now()
		defer func() { p.Took = time.Since(start) }()
		return f(cni, ctx, conf, &p.Runtime)
	})
	if err != nil {
		return fmt.Errorf("%s %s on %s: %w", verb, p.Name, p.Node.Name, err)
	}
	return nil
}

// Add runs ADD and sets Result and Addrs. A plugin's error wraps a *types.Error.
func (p *Pod) Add() error {
	return p.call("ADD", func(cni *libcni.CNIConfig, ctx context.Context, conf *libcni.NetworkConfigList, rt *libcni.RuntimeConf) error { //nolint:revive // the shape of libcni's methods
		raw, err := cni.AddNetworkList(ctx, conf, rt)
		if err != nil {
			return err
		}
		if p.Result, err = types100.GetResult(raw); err != nil {
			return err
		}
		p.Addrs = nil
		for _, ip := range p.Result.IPs {
			prefix, _ := netipx.FromStdIPNet(&ip.Address)
			p.Addrs = append(p.Addrs, prefix)
		}
		return nil
	})
}

// Check runs CHECK.
func (p *Pod) Check() error { return p.call("CHECK", (*libcni.CNIConfig).CheckNetworkList) }

// Del runs DEL. The namespace stays.
func (p *Pod) Del() error { return p.call("DEL", (*libcni.CNIConfig).DelNetworkList) }

// Destroy lets go of the namespace with no DEL, as a crash does. The kernel
// removes its links a moment later.
func (p *Pod) Destroy() {
	n := p.Node
	_ = n.Do(func() error {
		return errors.Join(unix.Unmount(p.Runtime.NetNS, unix.MNT_DETACH), os.Remove(p.Runtime.NetNS))
	})
	p.close()
	n.podsMu.Lock()
	defer n.podsMu.Unlock()
	n.pods = slices.DeleteFunc(n.pods, func(q *Pod) bool { return q == p })
}

// Remove is a Del that must succeed, and Destroy.
func (p *Pod) Remove() {
	p.Lab.T.Helper()
	p.Lab.Must(p.Del())
	p.Destroy()
}

// MTU returns that of the pod's interface.
func (p *Pod) MTU() int {
	p.Lab.T.Helper()
	return p.Link(p.Runtime.IfName).Attrs().MTU
}
