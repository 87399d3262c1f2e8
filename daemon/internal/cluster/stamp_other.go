//go:build !linux

package cluster

// Only the daemon follows a file, and it runs on Linux alone.
type fileStamp struct{}

func (*File) stamp() fileStamp { return fileStamp{} }
