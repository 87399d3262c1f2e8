// Command agnhost answers to those commands of Kubernetes' test image of that name that the conformance suite runs.
package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

func main() {
	port := pflag.String("port", "", "serve-hostname: the port")
	udp := pflag.Bool("udp", false, "serve-hostname: by UDP")
	pflag.Bool("tcp", false, "serve-hostname: by TCP, which is the default")
	pflag.Bool("http", false, "serve-hostname: unused by the suite")
	udpPort := pflag.String("udp-port", "", "netexec: the port")
	udpAddress := pflag.String("udp-listen-addresses", "", "netexec: one address")
	pflag.String("http-port", "", "netexec: unused by the suite")
	protocol := pflag.String("protocol", "tcp", "connect: tcp, udp or sctp")
	timeout := pflag.Duration("timeout", time.Second, "connect: how long to wait")
	pflag.Parse()

	var err error
	switch command := pflag.Arg(0); {
	case command == "serve-hostname" && *udp:
		err = serveUDP(":" + *port)
	case command == "serve-hostname":
		err = serveTCP(":" + *port)
	case command == "netexec":
		err = serveUDP(net.JoinHostPort(*udpAddress, *udpPort))
	case command == "porter":
		err = porter()
	case command == "connect":
		err = connect(*protocol, pflag.Arg(1), *timeout)
	default:
		err = fmt.Errorf("there is no command %q", command)
	}
	// The suite tells a drop from a refusal by this word.
	if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		err = errors.New("TIMEOUT")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func serveTCP(address string) error {
	listener, err := net.Listen("tcp", address)
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			_ = conn.Close()
		}
	}
	return err
}

func serveUDP(address string) error {
	conn, err := net.ListenPacket("udp", address)
	for data := make([]byte, 1); err == nil; {
		var from net.Addr
		if _, from, err = conn.ReadFrom(data); err == nil {
			_, _ = conn.WriteTo(data, from)
		}
	}
	return err
}

func porter() error {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if text, found := strings.CutPrefix(name, "SERVE_SCTP_PORT_"); found {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil {
				return err
			}
			return serveSCTP(uint16(port))
		}
	}
	return errors.New("no SERVE_SCTP_PORT_... is set")
}

func connect(protocol, address string, timeout time.Duration) error {
	if protocol == "sctp" {
		return connectSCTP(address, timeout)
	}
	conn, err := net.DialTimeout(protocol, address, timeout)
	if err != nil || protocol == "tcp" {
		return err
	}
	data := make([]byte, 1)
	if _, err := conn.Write(data); err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Now().Add(timeout))
	_, err = conn.Read(data)
	return err
}
