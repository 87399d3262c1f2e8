package sysctl

import (
	"errors"
	"io/fs"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestEnsure(t *testing.T) {
	kerneltest.Isolate(t)
	for _, want := range []bool{true, false} {
		if changed, err := Ensure("ipv4/ip_default_ttl", "9"); changed != want || err != nil {
			t.Errorf("got %v, %v; want %v", changed, err, want)
		}
	}
	if got := kerneltest.Sh(t, "cat /proc/sys/net/ipv4/ip_default_ttl"); got != "9" {
		t.Errorf("the kernel has %s", got)
	}
	if changed, err := Ensure("ipv4/ip_default_ttl", "many"); changed || !errors.Is(err, unix.EINVAL) {
		t.Errorf("a bad value gave %v, %v", changed, err)
	}
	gone := IPv4("gone", "forwarding")
	if _, err := Ensure(gone, "1"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing setting gave %v", err)
	}
	if changed, err := EnsureIfPresent(gone, "1"); changed || err != nil || SetIfPresent(gone, "1") != nil {
		t.Errorf("an optional setting gave %v, %v", changed, err)
	}
}

func TestStrictRP(t *testing.T) {
	kerneltest.Isolate(t)
	for values, want := range map[[2]string]bool{
		{"0", "0"}: false, {"1", "0"}: true, {"0", "1"}: true, {"2", "1"}: false, {"1", "2"}: false,
	} {
		kerneltest.Sh(t, "cd /proc/sys/net/ipv4/conf; echo %s >all/rp_filter; echo %s >lo/rp_filter", values[0], values[1])
		if got := StrictRP("lo"); got != want {
			t.Errorf("all and lo at %v: got %v", values, got)
		}
	}
}

func TestForwardIPv6KeepsAdvertisementsOfUplinksOnly(t *testing.T) {
	kerneltest.Isolate(t)
	const links = "eth0 veth0 off cni0 veth2c32365a792 veth2c32365a"
	kerneltest.Sh(t, `cd /proc/sys/net/ipv6/conf; echo 0 >all/forwarding
		for l in %s; do ip link add $l type bridge; echo 1 >$l/accept_ra; done; echo 0 >off/accept_ra`, links)
	for _, want := range []bool{true, false} {
		if changed, err := ForwardIPv6("cni0"); changed != want || err != nil {
			t.Errorf("got %v, %v; want %v", changed, err, want)
		}
	}
	got := kerneltest.Sh(t, "cd /proc/sys/net/ipv6/conf; cat all/forwarding; for l in %s; do cat $l/accept_ra; done", links)
	if got != "1 2 2 0 1 1 1" {
		t.Errorf("forwarding and each accept_ra are %s", got)
	}
}

// As in the DaemonSet's container, and then as on a thread that has entered a pod.
func TestReadOnlyRoot(t *testing.T) {
	kerneltest.Isolate(t)
	kerneltest.Must(t, unix.Unshare(unix.CLONE_NEWNS))
	kerneltest.Must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	dir := t.TempDir()
	kerneltest.Sh(t, `cd %s; mkdir jail; mount -t tmpfs tmpfs jail; cd jail; mkdir -p proc/sys/net host/proc/sys/net
		mount --bind -o ro /proc/sys/net proc/sys/net; mount --bind /proc/sys/net host/proc/sys/net`, dir)
	outside, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	kerneltest.Must(t, err)
	kerneltest.Must(t, unix.Chroot(dir+"/jail"))
	defer func() {
		kerneltest.Must(t, errors.Join(unix.Fchdir(outside), unix.Chroot("."), unix.Close(outside)))
		kerneltest.Must(t, unix.Unmount(dir+"/jail", unix.MNT_DETACH))
	}()
	for _, value := range []string{"9", "10"} {
		before, _ := Get("ipv4/ip_default_ttl")
		_, err := Ensure("ipv4/ip_default_ttl", value)
		if after, _ := Get("ipv4/ip_default_ttl"); err != nil || before != "64" || after != value {
			t.Errorf("it went from %s to %s, not %s: %v", before, after, value, err)
		}
		kerneltest.Must(t, unix.Unshare(unix.CLONE_NEWNET))
	}
}
