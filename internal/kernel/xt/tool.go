// Package xt runs the iptables programs, and compares rules however they spell
// them. Packages chains and ipset have what only the daemon needs, so that the
// plugin does not pay for their libraries.
package xt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// The limits on one run of a program.
const (
	LockSeconds = 10
	Timeout     = 30 * time.Second
)

// Flavour is one of the two kernel interfaces behind the programs. The kernel
// applies the rules of both, but each sees only its own.
type Flavour string

// The flavours.
const (
	Legacy Flavour = "legacy"
	NFT    Flavour = "nft"
)

// Tool is the programs of one flavour for one family.
type Tool struct {
	Flavour Flavour
	Family  inet.Family
}

// Tools lists all four.
var Tools = []Tool{{NFT, inet.IPv4}, {NFT, inet.IPv6}, {Legacy, inet.IPv4}, {Legacy, inet.IPv6}}

func (t Tool) base() string   { return [2]string{"iptables", "ip6tables"}[t.Family] }
func (t Tool) String() string { return t.base() + "-" + string(t.Flavour) }

// ErrNotInstalled means that a program is missing.
var ErrNotInstalled = errors.New("is not in PATH; install the iptables package")

// Program returns the path of the tool's iptables, which must be in PATH.
func (t Tool) Program(ctx context.Context) (string, error) { return t.find(ctx, "", "") }

// helper returns the path of iptables-save or -restore. The plugin runs those,
// and a runtime may pass it no PATH.
func (t Tool) helper(ctx context.Context, suffix string) (string, error) {
	return t.find(ctx, suffix, "", "/usr/sbin/", "/sbin/")
}

// find looks in each of dirs, where "" stands for PATH.
func (t Tool) find(ctx context.Context, suffix string, dirs ...string) (string, error) {
	look := func(name string) string {
		for _, dir := range dirs {
			if path, err := exec.LookPath(dir + name); err == nil {
				return path
			}
		}
		return ""
	}
	if path := look(t.String() + suffix); path != "" {
		return path, nil
	}
	// Some systems ship one flavour, under the plain names.
	if path, plain := look(t.base()+suffix), look(t.base()); path != "" && plain != "" {
		version, err := run(ctx, plain, "", "--version")
		if ctx.Err() != nil {
			return "", ctx.Err()
		}
		if err == nil && strings.Contains(version, "nf_tables") == (t.Flavour == NFT) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s%s %w", t, suffix, ErrNotInstalled)
}

// Installed reports whether the flavour's rules can be saved and restored here.
func (f Flavour) Installed(ctx context.Context) bool {
	_, err := Tool{Flavour: f}.helper(ctx, "-restore")
	return err == nil
}

func run(ctx context.Context, path, input string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	// A wrapper script's child outlives the script and keeps the pipes open.
	cmd.WaitDelay = 250 * time.Millisecond
	out, err := cmd.Output()
	switch {
	case err == nil:
		return string(out), nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("%s: %w", path, ctx.Err())
	}
	return "", fmt.Errorf("%s: %s: %w", path, strings.Join(strings.Fields(stderr.String()), " "), err)
}

// NFTTable names the table in which iptables-nft keeps one of its own.
func NFTTable(f inet.Family, table string) nft.TableID {
	return nft.TableID{Family: nft.FamilyOf(f), Name: table}
}

// MayHave runs nothing. It is false only if the chain does not exist.
func (t Tool) MayHave(c *nft.Conn, table, chain string) bool {
	if t.Flavour == Legacy {
		return slices.Contains(LegacyTables(t.Family), table)
	}
	_, exists, err := c.Chain(NFTTable(t.Family, table), chain)
	return exists || err != nil
}

// Choose picks the flavour that the host's other rules are in, so that the order
// of rules means something. The kubelet's hint comes first, then where NAT is done.
func Choose(ctx context.Context, c *nft.Conn) (Flavour, error) {
	order := []Flavour{NFT, Legacy}
	if c.Supported() != nil {
		order = []Flavour{Legacy}
	} else if prefersLegacy(ctx, c) {
		slices.Reverse(order)
	}
	for _, flavour := range order {
		if flavour.Installed(ctx) {
			return flavour, ctx.Err()
		}
	}
	return "", fmt.Errorf("%s %w", Tool{Flavour: order[0]}, ErrNotInstalled)
}

func prefersLegacy(ctx context.Context, c *nft.Conn) bool {
	const hintTable, hint = "mangle", "KUBE-IPTABLES-HINT"
	hinted, translates := map[Flavour]bool{}, map[Flavour]bool{}
	for _, t := range Tools {
		hasHint := t.MayHave(c, hintTable, hint)
		if hasHint && t.Flavour == Legacy {
			saved, _ := t.Save(ctx) // without the program that flavour is out anyway
			hasHint = slices.Contains(saved, Line{Table: hintTable, Chain: hint})
		}
		hinted[t.Flavour] = hinted[t.Flavour] || hasHint
		translates[t.Flavour] = translates[t.Flavour] || t.MayHave(c, "nat", "POSTROUTING")
	}
	if hinted[Legacy] || hinted[NFT] {
		return hinted[Legacy]
	}
	return translates[Legacy] && !translates[NFT]
}
