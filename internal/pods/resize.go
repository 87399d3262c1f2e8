package pods

import (
	"errors"
	"strconv"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/shaping"
	"k3snet.io/k3snet/internal/pods/state"
)

// mtuFile holds the MTU that the node's pods were last given.
const mtuFile = state.Dir + "/mtu"

// resizePods gives the running pods the node's MTU, once after each change. A
// bridge drops a frame that its port cannot carry without telling the sender, so
// pods of two sizes would lose each other's large datagrams. It falls to ADD,
// which is where they would meet, because the daemon may not enter a pod.
//
// A pod that cannot be resized is no reason to refuse a new one.
func (h *host) resizePods(bridge link.Link) {
	mtu := h.bridge.MTU
	if last, _ := state.Read(mtuFile); h.Standalone || string(last) == strconv.Itoa(mtu) {
		return
	}
	veths, _ := recordedVeths()
	for _, veth := range veths {
		rec, ok := readRecord(veth)
		if !ok || rec.MTU == mtu || rec.Network != h.Name {
			continue
		}
		port, err := h.links.Get(veth)
		if _, marked := port.Mark(); err != nil || !marked || port.Master != bridge.Index {
			continue
		}
		_ = inPod(rec.NetNS, func(pod *link.Conn) error {
			end, err := pod.Get(rec.IfName)
			// Another MTU than ours is a later plugin's choice.
			if err != nil || end.Index != port.Peer || end.Peer != port.Index || end.MTU != rec.MTU && end.MTU != mtu {
				return err
			}
			if err := pod.SetMTU(&end, mtu); err != nil {
				return err
			}
			rec.MTU = mtu
			_ = h.links.SetMTU(&port, mtu) // or Repair does, from the record
			// A token bucket must hold a whole frame.
			return errors.Join(rec.write(), shaping.Apply(h.links, port, rec.Limits))
		})
	}
	_ = state.Write(mtuFile, []byte(strconv.Itoa(mtu)))
}
