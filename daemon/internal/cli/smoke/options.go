package smoke

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Options steer Run.
type Options struct {
	Namespace, Selector string
	Force               bool
	// Timeout bounds each wait for pods; Patience, the retries of a check.
	Timeout, Patience time.Duration
	// Egress holds places outside the cluster, as HOST:PORT, that pods should reach by TCP.
	Egress []string
	// Skip holds some of Skippable.
	Skip     []string
	HostPort uint16
}

var skippable = []kind{service, hairpin, fullMTU, nodePort, hostPort, policy, dns, api}

// Skippable returns the words for Options.Skip.
func Skippable() (words []string) {
	for _, k := range skippable {
		words = append(words, k.word())
	}
	return words
}

// Validate names the flag that is wrong.
func (o Options) Validate() error {
	switch {
	case o.Patience <= 0:
		return errors.New("--check-timeout must be positive")
	case o.HostPort == 0:
		return errors.New("--host-port must be a port; --skip=host-port leaves the check out")
	case len(o.Egress) > maxEgress:
		return fmt.Errorf("--egress takes at most %d addresses", maxEgress)
	}
	for _, word := range o.Skip {
		if !slices.Contains(Skippable(), strings.ToLower(word)) {
			return fmt.Errorf("--skip: there is no check %q; choose among %s", word, strings.Join(Skippable(), ", "))
		}
	}
	for _, target := range o.Egress {
		host, port, _ := net.SplitHostPort(target)
		if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || host == "" {
			return fmt.Errorf("--egress: %q is not a host and a TCP port, such as example.com:443 or [2001:db8::1]:443", target)
		}
	}
	return nil
}
