package serve

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// endpoint is a set of paths and where they are served.
type endpoint struct {
	Name     string
	Listener config.Listener
	Handlers map[string]http.Handler
}

// listen serves the endpoints until ctx ends. They may share a port and still
// differ in their addresses.
func listen(ctx context.Context, endpoints ...endpoint) error {
	muxes, binds := map[int]*http.ServeMux{}, map[int][]netip.Addr{}
	for _, e := range endpoints {
		port := e.Listener.Port
		if port == 0 {
			continue
		}
		addrs, err := resolve(e.Listener.Bind)
		if err != nil {
			return fmt.Errorf("the %s endpoint: %w", e.Name, err)
		}
		if muxes[port] == nil {
			muxes[port] = http.NewServeMux()
		}
		binds[port] = append(binds[port], addrs...)
		for path, handler := range e.Handlers {
			muxes[port].Handle("GET "+path, only(addrs, handler))
		}
	}
	for port, addrs := range binds {
		if err := listenTCP(ctx, port, addrs, muxes[port]); err != nil {
			return err
		}
	}
	return nil
}

func covers(bind, a netip.Addr) bool {
	return bind == a || bind.IsUnspecified() && bind.Is4() == a.Is4()
}

func only(addrs []netip.Addr, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
		if ok && slices.ContainsFunc(addrs, func(bind netip.Addr) bool { return covers(bind, local.AddrPort().Addr().Unmap()) }) {
			next.ServeHTTP(w, r)
		} else {
			http.NotFound(w, r)
		}
	})
}

func listenTCP(ctx context.Context, port int, addrs []netip.Addr, handler http.Handler) error {
	slices.SortFunc(addrs, netip.Addr.Compare) // a family's wildcard comes first
	var bound []netip.Addr
	for _, a := range addrs {
		if slices.ContainsFunc(bound, func(bind netip.Addr) bool { return covers(bind, a) }) {
			continue
		}
		network := "tcp6"
		if a.Is4() {
			network = "tcp4"
		}
		l, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(netip.AddrPortFrom(a, uint16(port))))
		noIPv6 := errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL)
		if noIPv6 && a.Is6() && (a.IsLoopback() || a.IsUnspecified()) && len(bound) > 0 {
			continue
		}
		if err != nil {
			return fmt.Errorf("%w; choose another port or address for health and metrics", err)
		}
		bound = append(bound, a)
		serveOn(ctx, l, handler)
	}
	return nil
}

// resolve turns addresses, CIDRs and interface names into addresses.
func resolve(bind []string) (addrs []netip.Addr, err error) {
	for _, entry := range bind {
		if a, err := netip.ParseAddr(entry); err == nil {
			addrs = append(addrs, a)
			continue
		}
		var local []net.Addr
		cidr, notCIDR := netip.ParsePrefix(entry)
		if notCIDR == nil {
			local, err = net.InterfaceAddrs()
		} else if link, missing := net.InterfaceByName(entry); missing == nil {
			local, err = link.Addrs()
		} else {
			err = errors.New("there is no such interface")
		}
		if err != nil {
			return nil, fmt.Errorf("bind %q: %w", entry, err)
		}
		for _, text := range local {
			if p, err := netip.ParsePrefix(text.String()); err == nil && !p.Addr().IsLinkLocalUnicast() && (notCIDR != nil || cidr.Contains(p.Addr())) {
				addrs = append(addrs, p.Addr())
			}
		}
	}
	if len(addrs) == 0 {
		return nil, fmt.Errorf("this node has no address in %q; bind it elsewhere", bind)
	}
	return addrs, nil
}

// listenSocket serves handler on the daemon's socket until ctx ends. The
// caller holds the daemon's lock.
func listenSocket(ctx context.Context, handler http.Handler) error {
	_ = os.Remove(layout.Socket)
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: layout.Socket, Net: "unix"})
	if err != nil {
		return err
	}
	// By the time that it closes, the name may be a later daemon's.
	l.SetUnlinkOnClose(false)
	serveOn(ctx, l, handler)
	return os.Chmod(layout.Socket, 0o600)
}

func serveOn(ctx context.Context, l net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10}
	go func() { _ = server.Serve(l) }()
	context.AfterFunc(ctx, func() { _ = server.Close() })
}
