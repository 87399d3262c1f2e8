#!/bin/sh
# Builds the image for each ARM processor and runs its programs under qemu-user,
# with nothing but the image's own files in sight. Builds the kubectl plugin for macOS and Windows.
set -eu
cd "$(dirname "$0")/.."
scripts/tools.sh cross
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# These are not run, and without optimisation they take a third less time.
for target in darwin/arm64 windows/amd64; do
	GOOS=${target%/*} GOARCH=${target#*/} CGO_ENABLED=0 \
		go build -buildvcs=false -trimpath -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o "$work/plugin" ./daemon/kubectl-k3snet
	echo "$target: ok: the kubectl plugin builds"
done

for pair in arm64:aarch64 arm:arm; do
	arch=${pair%:*} qemu=qemu-${pair#*:}-static root=$work/${pair%:*}
	make -s image ARCHES="$arch" IMAGEFLAGS="-o $work/image.tar"
	mkdir "$root" "$root.oci"
	tar -xf "$work/image.tar" -C "$root.oci"
	for blob in "$root.oci"/blobs/sha256/*; do
		if gzip -t <"$blob" 2>/dev/null; then tar -xzf "$blob" -C "$root"; fi
	done
	cp "$(command -v "$qemu")" "$root/qemu"

	# expect TEXT COMMAND...
	expect() {
		want=$1
		shift
		out=$(scripts/as-root.sh env CNI_COMMAND=VERSION unshare --net --root "$root" /qemu "$@" 2>&1 </dev/null) || true
		case $out in
		*"$want"*) echo "$arch: ok: $*" ;;
		*) printf '%s: %s printed no "%s":\n%s\n' "$arch" "$*" "$want" "$out" >&2 && exit 1 ;;
		esac
	}
	expect '"1.1.0"' /usr/bin/k3snet
	expect 'backend: host-gw' /usr/bin/k3snet-daemon --backend=host-gw --write-config-to=-
	# The nft flavour stops at once without netfilter's netlink, which qemu-user
	# lacks. Its loader still shows that every library is there.
	expect 'libnftnl.so.11 => /' -E LD_TRACE_LOADED_OBJECTS=1 /usr/sbin/iptables-nft
	expect '(legacy)' /usr/sbin/iptables-legacy --version
	expect 'ACCEPT' /usr/sbin/ip6tables-legacy -j ACCEPT --help
done
