package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// addForeignProgram puts one that passes everything at the end of the uplink's ingress.
func addForeignProgram(n *lab.Node) ebpf.ProgramID {
	const next = -1
	p, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, next), asm.Return()}})
	n.Lab.Must(err)
	defer func() { _ = p.Close() }()
	options := link.RawAttachProgramOptions{Target: n.Link("eth0").Attrs().Index, Program: p, Attach: ebpf.AttachTCXIngress}
	n.Must(func() error { return link.RawAttachProgram(options) })
	info, err := p.Info()
	n.Lab.Must(err)
	id, _ := info.ID()
	return id
}

// While a qdisc is added or deleted, the kernel drops what the device sends.
func TestFastPathComesAndGoesWithNoLoss(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n, old, far := l.Nodes[0], l.Nodes[0].Pod(), l.Nodes[1].Pod()
	if n.TCXPrograms() == nil {
		lab.KernelLacks(t, "tcx")
	}
	l.WaitMesh()
	pinger, conn := old.StartPinger(far.IP(lab.V4)), fastConnect(old, far.IP(lab.V4), lab.Port)
	start := func(pods int) {
		n.StartDaemon()
		n.WaitFastPath(pods)
		fastCarries(n, 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets("vxlan"))
		l.Must(conn.Echo(4 << 20))
	}
	qdiscs := func() lab.Snapshot { return n.Kernel().Matching("^qdisc") }
	before := qdiscs()
	n.StopDaemon()
	n.EnableFastPath()
	start(1)
	l.Must(qdiscs().Equal(before))

	n.AddPod("new")
	n.WaitFastPath(2)
	before = qdiscs()
	n.KillDaemon()
	n.StartWithoutFastPath()
	l.Must(qdiscs().Equal(before))

	// Another's program must see every packet, and stays.
	n.StopDaemon()
	n.EnableFastPath()
	start(2)
	foreign := addForeignProgram(n)
	n.Sh("ip link set eth0 alias changed")
	l.Eventually("our program moves behind the other", func() error {
		if have := n.TCXPrograms()["eth0"]; len(have) != 3 || have[0] != foreign {
			return fmt.Errorf("the uplink has %v, and the other is %d", have, foreign)
		}
		return nil
	})
	n.StopDaemon()
	if have := n.TCXPrograms()["eth0"]; !slices.Equal(have, []ebpf.ProgramID{foreign}) {
		t.Errorf("after a stop the uplink has %v, want only %d", have, foreign)
	}

	// Programs that nobody knows any more must not get in the way.
	start(2)
	n.KillDaemon()
	n.Sh("rm /run/k3snet/fast-path-tcx.json")
	start(2)
	pinger.WantNoLoss()
}
