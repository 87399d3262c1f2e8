package chains

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"github.com/coreos/go-iptables/iptables"
	"github.com/vishvananda/netns"

	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// clients holds the library's client for each path, because making one runs the program.
var clients sync.Map

func client(path string) (*iptables.IPTables, error) {
	if known, ok := clients.Load(path); ok {
		return known.(*iptables.IPTables), nil
	}
	made, err := iptables.New(iptables.Path(path), iptables.Timeout(xt.LockSeconds))
	if err == nil {
		clients.Store(path, made)
	}
	return made, err
}

// lister is one of the library's methods that list a chain.
type lister func(c *iptables.IPTables, table, chain string) ([]string, error)

// run returns as soon as ctx ends. The library takes no context, so its program
// is then left to finish by itself, which is safe because it only reads.
func (l lister) run(ctx context.Context, path, table, chain string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, xt.Timeout)
	defer cancel()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	callers, err := netns.GetFromPath(threadNamespace)
	if err != nil {
		return nil, err
	}
	var lines []string
	done := make(chan error, 1)
	go func() {
		defer callers.Close()
		var c *iptables.IPTables
		err := enter(callers)
		if err == nil {
			c, err = client(path)
		}
		if err == nil {
			lines, err = l(c, table, chain)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return lines, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

const threadNamespace = "/proc/thread-self/ns/net"

// enter moves the goroutine to a network namespace, unless it is there already.
func enter(wanted netns.NsHandle) error {
	own, err := netns.GetFromPath(threadNamespace)
	if err != nil {
		return err
	}
	defer own.Close()
	if own.Equal(wanted) {
		return nil
	}
	runtime.LockOSThread() // never unlocked, so the runtime discards the thread
	return netns.Set(wanted)
}

func (l lister) rules(ctx context.Context, c *nft.Conn, t xt.Tool, table, chain string) (rules []xt.Spec, exists bool, err error) {
	if !t.MayHave(c, table, chain) {
		return nil, false, nil
	}
	path, err := t.Program(ctx)
	if err != nil {
		return nil, false, err
	}
	lines, err := l.run(ctx, path, table, chain)
	if failed, ok := errors.AsType[*iptables.Error](err); ok && failed.ExitStatus() == 1 && t.Flavour == xt.Legacy {
		return nil, false, nil // no such chain
	}
	if err != nil {
		return nil, false, fmt.Errorf("listing %s chain %s: %w", t, chain, err)
	}
	for _, line := range lines {
		if rule, ok := strings.CutPrefix(strings.TrimSpace(line), "-A "+chain+" "); ok {
			rules = append(rules, xt.Spec(rule))
		}
	}
	return rules, true, nil
}

// List returns a chain's rules. It runs nothing unless the chain may exist, and
// never creates a table.
func List(ctx context.Context, c *nft.Conn, t xt.Tool, table, chain string) (rules []xt.Spec, exists bool, err error) {
	return lister((*iptables.IPTables).List).rules(ctx, c, t, table, chain)
}

// Packets returns what the chain's rules have counted, summed by their comments.
func (ch Chain) Packets(ctx context.Context, c *nft.Conn, t xt.Tool) (map[string]uint64, error) {
	rules, _, err := lister((*iptables.IPTables).ListWithCounters).rules(ctx, c, t, ch.Table, ch.Name)
	counts := map[string]uint64{}
	for _, rule := range rules {
		packets, _ := strconv.ParseUint(rule.Value("-c"), 10, 64)
		counts[rule.Comment()] += packets
	}
	return counts, err
}
