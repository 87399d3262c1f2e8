//go:build !linux

package kube

import "syscall"

// Only commands run on other systems, and their requests have deadlines.
var boundUnacknowledged func(network, address string, c syscall.RawConn) error
