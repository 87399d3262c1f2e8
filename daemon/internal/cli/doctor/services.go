package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// dialTimeout lets the kernel try three times.
	dialTimeout = 4 * time.Second

	proxyHealthPort, proxyMetricsPort = 10256, 10249
)

// proxySigns are in the names of kube-proxy's chains and tables, in each of its modes.
var proxySigns = regexp.MustCompile(`KUBE-SERVICES|KUBE-FORWARD|kube-proxy`)

// apiService returns the address of the Service "kubernetes", which the kubelet tells every pod.
func apiService() netip.AddrPort {
	service, _ := netip.ParseAddrPort(net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")))
	return service
}

func dial(ctx context.Context, to netip.AddrPort) error {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", to.String())
	if err != nil {
		return err
	}
	return conn.Close()
}

// outcome says how a connection failed, without the addresses.
func outcome(err error) string {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno.Error()
	}
	return "no answer"
}

// usesService reports whether the daemon reaches the API by its Service.
func (f *facts) usesService() bool {
	return f.service.IsValid() && f.cfg.Node.Kubeconfig == "" && f.cfg.Node.APIURL == ""
}

// serviceUnrouted reports that the node's own packets for Services never get as far as kube-proxy's rules.
func (f *facts) serviceUnrouted() bool {
	if !f.service.IsValid() {
		return false
	}
	_, err := f.conn.RouteTo(f.service.Addr())
	return err != nil
}

// checkProxy finds rules that their kube-proxy has left behind. They serve on, so
// nothing else shows until a Service changes. A node without them has a
// replacement or nothing, and the check of the API's Service tells which.
func checkProxy(ctx context.Context, f *facts) ([]Finding, error) {
	switch {
	case f.cfg.Node.NodesFile != "":
		return nil, errNotApplicable
	case !f.privileged:
		return nil, errNoRights
	case f.sign(proxySigns) == "":
		return nil, nil
	}
	client := http.Client{Timeout: apiTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
	for _, addr := range slices.Concat([]netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}, f.status.Node.Addresses) {
		health := netip.AddrPortFrom(addr, proxyHealthPort)
		if dial(ctx, health) != nil {
			if dial(ctx, netip.AddrPortFrom(addr, proxyMetricsPort)) == nil {
				return nil, nil
			}
			continue
		}
		answer, err := client.Get("http://" + health.String() + "/livez")
		if err != nil {
			return nil, fmt.Errorf("asking kube-proxy: %w", err)
		}
		_ = answer.Body.Close()
		if answer.StatusCode != http.StatusServiceUnavailable {
			return nil, nil
		}
		return []Finding{{"kube-proxy runs, but says that it cannot keep its rules up to date", "read its log; under k3s that is k3s's own"}}, nil
	}
	return []Finding{{
		fmt.Sprintf("kube-proxy has stopped: its rules are here, but nothing listens on its ports %d and %d, "+
			"so no change to a Service takes effect",
			proxyHealthPort, proxyMetricsPort),
		"start it again, or under k3s restart k3s; if something has replaced it, remove its rules with kube-proxy --cleanup",
	}}, nil
}

// checkService connects to the one Service that every cluster has.
func checkService(_ context.Context, f *facts) ([]Finding, error) {
	switch {
	case !f.service.IsValid():
		return nil, errNotApplicable
	case f.serviceErr == nil:
		return nil, nil
	case f.serviceUnrouted():
		return nil, errors.New("this node itself has no route to the Services' addresses")
	}
	cause := fmt.Sprintf("the API's Service %s cannot be reached (%s)", f.service, outcome(f.serviceErr))
	if f.privileged && f.sign(proxySigns) == "" {
		return []Finding{{cause + ", and kube-proxy has no rules here", "run kube-proxy, or a replacement, on this node"}}, nil
	}
	return []Finding{{
		cause, "check that the API server is up, and that no firewall stands before the addresses in: kubectl get endpointslice kubernetes",
	}}, nil
}

// checkDNS asks the cluster's DNS for the name of its own address, which needs
// neither the cluster's domain nor a server upstream. "No such name" is an answer too.
func checkDNS(ctx context.Context, f *facts) ([]Finding, error) {
	const tries, patience = 3, 2 * time.Second
	switch {
	case !f.dns.IsValid():
		return nil, errNotApplicable
	case f.serviceErr != nil:
		return nil, errors.New("this node itself reaches no Service")
	}
	server := netip.AddrPortFrom(f.dns, dnsPort)
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, "udp", server.String())
	}}
	for range tries {
		try, cancel := context.WithTimeout(ctx, patience)
		_, err := resolver.LookupAddr(try, f.dns.String())
		cancel()
		if failure, ok := errors.AsType[*net.DNSError](err); err == nil || ok && failure.IsNotFound {
			return nil, nil
		}
	}
	return []Finding{{
		fmt.Sprintf("the cluster's DNS at %s gives no answer over UDP", server),
		"read its pods' logs; kubectl k3snet trace, from any pod to that address, finds a rule or policy that drops the questions",
	}}, nil
}
