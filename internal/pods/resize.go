package pods

import (
	"errors"
	"strconv"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// mtuFile holds the MTU that the node's pods were last given.
const mtuFile = layout.RunDir + "/mtu"

// resizePods gives the running pods the node's MTU, once after each change. A
// bridge drops a frame that its port cannot carry without telling the sender, so
// pods of two sizes would lose each other's large datagrams. It falls to ADD,
// which is where they would meet, because the daemon may not enter a pod.
//
// A pod that cannot be resized is no reason to refuse a new one.
func (op *operation) resizePods(br rtnl.Link) {
	mtu := op.bridge.MTU
	if last, _ := files.Read(mtuFile, files.MaxState); op.Standalone || string(last) == strconv.Itoa(mtu) {
		return
	}
	veths, _ := recordedVeths()
	for _, veth := range veths {
		rec, ok := readRecord(veth)
		if !ok || rec.MTU == mtu || rec.Network != op.Name {
			continue
		}
		port, err := op.links.LinkByName(veth)
		if _, tagged := bridge.TagOf(port); err != nil || !tagged || port.Master != br.Index {
			continue
		}
		_ = op.resizePod(rec, port)
	}
	_ = files.Write(mtuFile, []byte(strconv.Itoa(mtu)), stateMode)
}

func (op *operation) resizePod(rec record, port rtnl.Link) error {
	mtu := op.bridge.MTU
	var resized bool
	err := inPod(rec.NetNS, func(pod *rtnl.Conn) error {
		end, err := pod.LinkByName(rec.IfName)
		// Another MTU than ours is a later plugin's choice.
		hasOurMTU := end.MTU == rec.MTU || end.MTU == mtu
		if err != nil || !arePeers(port, end) || !hasOurMTU {
			return err
		}
		resized = true
		return pod.SetLink(end, rtnl.MTU(mtu))
	})
	if err != nil || !resized {
		return err
	}
	rec.MTU, port.MTU = mtu, mtu
	_ = op.links.SetLink(port, rtnl.MTU(mtu)) // or a repair does, from the record
	// A token bucket must hold a whole frame.
	return errors.Join(rec.write(), shaping.Apply(op.links, port, rec.Limits))
}

func arePeers(a, b rtnl.Link) bool { return a.Peer == b.Index && b.Peer == a.Index }
