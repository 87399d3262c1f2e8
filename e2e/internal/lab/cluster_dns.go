package lab

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

// DNSAddress is the ClusterIP of kube-dns, and the name server of pods that use the cluster's DNS.
const DNSAddress = "10.43.0.10"

// apiName is the one name that the lab's DNS knows.
const apiName = "kubernetes.default.svc.cluster.local."

const dnsManifest = `apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec: {clusterIP: %s, ports: [{name: dns, port: 53, protocol: UDP}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns, kubernetes.io/service-name: kube-dns}}
addressType: IPv4
ports: [{name: dns, port: 53, protocol: UDP}]
endpoints: [{addresses: [%s], nodeName: %s, conditions: {ready: true}}]
`

// ServeDNS makes a running pod the backend of the Service kube-dns, by UDP and
// IPv4, until its next Wait. kube-proxy takes a moment to follow.
func (c *Cluster) ServeDNS(p *KubePod) {
	c.T.Helper()
	p.ServeNames()
	c.Apply(fmt.Sprintf(dnsManifest, DNSAddress, p.IP(V4), p.Node.Name))
}

// ServeNames answers DNS on port 53, by UDP and IPv4.
func (h *Host) ServeNames() {
	var conn *net.UDPConn
	h.Must(func() (err error) { conn, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 53}); return err })
	h.own(conn)
	go func() {
		for buf := make([]byte, 1500); ; {
			n, from, err := conn.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			if answer, err := answerDNS(buf[:n]); err == nil {
				_, _ = conn.WriteToUDPAddrPort(answer, from)
			}
		}
	}()
}

func answerDNS(query []byte) ([]byte, error) {
	var m dnsmessage.Message
	if err := m.Unpack(query); err != nil {
		return nil, err
	}
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	for _, q := range m.Questions {
		if !strings.EqualFold(q.Name.String(), apiName) {
			m.RCode = dnsmessage.RCodeNameError
		} else if q.Type == dnsmessage.TypeA {
			m.Answers = append(m.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
				Body:   &dnsmessage.AResource{A: netip.MustParseAddr("10.43.0.1").As4()},
			})
		}
	}
	return m.Pack()
}
