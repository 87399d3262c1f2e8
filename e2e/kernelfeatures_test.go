package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// These tests need what a small kernel may lack, and so also run in the VM.

func TestUplinkIsAVLANOnABond(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
	if _, err := l.Router.Try("sh", "-ec", "ip link add idle type bond; ip link add lan.7 up link lan type vlan id 7"); err != nil {
		lab.KernelLacks(t, "VLANs or bonds")
	}
	l.Router.Sh("ip addr add 172.20.0.1/24 dev lan.7")
	const addVLAN = "ip link add bond0.7 up link bond0 type vlan id 7; ip addr add %s dev bond0.7; ip route add default via 172.20.0.1"
	for i, n := range l.Nodes {
		n.Plug(l.LAN, "eth1")
		n.Addrs = []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("172.20.0.%d/24", 11+i))}
		n.Sh(`ip link add bond0 type bond mode active-backup miimon 100
			for port in eth0 eth1; do ip addr flush dev $port; ip link set $port down; ip link set $port master bond0; done
			ip link set bond0 up; `+addVLAN, n.Addrs[0])
	}
	l.WriteNodesFile()
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.StartDaemons()
	n1.WaitStatus(`"interface":"bond0.7"`)
	l.CheckTraffic()

	conn, err := n1.Pod().Connect(n2.Pod().IP(lab.V4), lab.Port)
	l.Must(err)
	l.Router.Sh("ip link set %s down", n1.SwitchPort())
	l.Must(conn.Echo(4000))
	// A network manager makes a VLAN anew when its settings change.
	n1.Sh("ip link del bond0.7; "+addVLAN, n1.Addrs[0])
	l.Must(conn.Echo(4000))
}

// ipvsProxy is the gist of what kube-proxy does in IPVS mode, for a Service with a node port.
const ipvsProxy = `ip link add kube-ipvs0 type dummy; ip addr add $SERVICE dev kube-ipvs0
echo 1 >/proc/sys/net/ipv4/vs/conntrack
for at in $SERVICE:80 $NODE:30080; do ipvsadm -A -t $at -s rr; ipvsadm -a -t $at -r $BACKEND:7000 -m; done
iptables-restore --noflush <<END
*nat
:KUBE-SERVICES - [0:0]
-I PREROUTING -j KUBE-SERVICES
-I OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES ! -s 10.42.0.0/16 -d $SERVICE -j MARK --or-mark 0x4000
-A KUBE-SERVICES -p tcp --dport 30080 -j MARK --or-mark 0x4000
-A KUBE-SERVICES -d $SERVICE -p tcp --dport 80 -j ACCEPT
-A POSTROUTING -s $BACKEND -d $BACKEND -j MASQUERADE
-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
COMMIT
*filter
:FORWARD DROP [0:0]
-A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
END`

func TestServicesOfIPVS(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: []string{"--cluster-cidr=10.42.0.0/16", "--host-port-addresses=all"}})
	n1, n2, service := l.Nodes[0], l.Nodes[1], netip.MustParseAddr("10.42.99.1")
	if _, err := n1.Try(lab.Need(t, "ipvsadm"), "-Ln"); err != nil {
		lab.KernelLacks(t, "IPVS")
	}
	for _, n := range l.Nodes {
		n.Sh("SERVICE=%s NODE=%s BACKEND=10.42.2.2\n%s", service, n.IP(lab.V4), ipvsProxy)
	}
	l.StartDaemons()
	backend, client := n2.Pod(), n1.NewPod("client")
	client.Runtime.CapabilityArgs = mapped(80, "")
	l.Must(client.Add())
	client.WaitReach(backend.IP(lab.V4))
	for _, c := range []struct {
		from       *lab.Host
		to, source netip.Addr
		port       int
	}{
		{client.Host, service, client.IP(lab.V4), 80},
		{n1.Host, service, n1.PodCIDR(lab.V4).Addr(), 80},
		{n2.Host, service, service, 80},
		{backend.Host, service, n2.Gateway(lab.V4), 80},
		{l.Outside, n1.IP(lab.V4), n1.PodCIDR(lab.V4).Addr(), 30080},
	} {
		if reply, err := c.from.TCP(c.to, c.port); err != nil || reply.Server != backend.Name || reply.Source != c.source {
			t.Errorf("from %s to %s port %d: got %+v, %v; want the backend to see %s", c.from.Name, c.to, c.port, reply, err, c.source)
		}
	}
	l.Must(answers(l.Outside, n1.IP(lab.V4), 80, client, l.Outside.IP(lab.V4)))
}

// sctpSocket returns one whose calls give up after lab.Timeout.
func sctpSocket(t *testing.T, h *lab.Host) (fd int) {
	err := h.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	})
	if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.ESOCKTNOSUPPORT) {
		lab.KernelLacks(t, "SCTP")
	}
	h.Lab.Must(err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	limit := unix.NsecToTimeval(lab.Timeout.Nanoseconds())
	for _, option := range []int{unix.SO_RCVTIMEO, unix.SO_SNDTIMEO} {
		h.Lab.Must(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, option, &limit))
	}
	return fd
}

// uninterrupted repeats a call that one of Go's own signals has cut short.
func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func TestSCTPHostPorts(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	sctpSocket(t, l.Outside)
	var pods []*lab.Pod
	for _, mode := range []string{"nftables", "iptables"} {
		pod := l.AddNode(lab.NodeOptions{Args: []string{"--firewall-mode=" + mode}}).NewPod(mode)
		pod.Runtime.CapabilityArgs["portMappings"] = []keys{{"hostPort": 3868, "containerPort": lab.Port, "protocol": "sctp"}}
		l.Must(pod.Add())
		pods = append(pods, pod)
	}
	for i, pod := range pods {
		listener, far := sctpSocket(t, pod.Host), pods[1-i]
		l.Must(errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Port: lab.Port}), unix.Listen(listener, 1)))
		wantMessage := func(from *lab.Host, to netip.Addr, port int) {
			t.Logf("from %s to %s port %d", from.Name, to, port)
			client, got := sctpSocket(t, from), make([]byte, 100)
			// The association is waited for at the far end.
			l.Must(unix.SetNonblock(client, true))
			if err := unix.Connect(client, &unix.SockaddrInet4{Addr: to.As4(), Port: port}); !errors.Is(err, unix.EINPROGRESS) {
				l.Must(err)
			}
			var server, size int
			var source unix.Sockaddr
			l.Must(uninterrupted(func() (err error) { server, source, err = unix.Accept4(listener, unix.SOCK_CLOEXEC); return err }))
			defer func() { _ = unix.Close(server) }()
			_, err := unix.Write(client, []byte(lab.Marker))
			l.Must(errors.Join(err, uninterrupted(func() (err error) { size, err = unix.Read(server, got); return err })))
			if seen := netip.AddrFrom4(source.(*unix.SockaddrInet4).Addr); seen != from.IP(lab.V4) || string(got[:size]) != lab.Marker {
				t.Errorf("the pod got %q from %s", got[:size], seen)
			}
		}
		wantMessage(l.Outside, pod.Node.IP(lab.V4), 3868)
		far.WaitReach(pod.IP(lab.V4))
		wantMessage(far.Host, pod.IP(lab.V4), lab.Port)
	}
}
