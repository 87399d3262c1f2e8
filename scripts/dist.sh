#!/bin/sh
# Usage: dist.sh DIR VERSION TARGET...
# Packs executables into release archives in DIR. The target ARCH takes the host's
# from dist/linux-ARCH, and OS/ARCH the kubectl plugin from dist/kubectl-OS-ARCH.
set -eu
umask 022
out=$1 version=$2
shift 2
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

stage_host() {
	name=k3snet-$version-linux-$1
	mkdir -p "$work/$name/bin"
	cp "dist/linux-$1/k3snet" "dist/linux-$1/k3snet-daemon" "$work/$name/bin"
	cp -RL LICENSE "dist/linux-$1/THIRD-PARTY-LICENSES" install.sh conf docs "$work/$name"
	[ ! -f README.md ] || cp README.md "$work/$name"
	(cd "$work/$name" && find . -type f | LC_ALL=C sort | xargs sha256sum) >"$work/sums"
	mv "$work/sums" "$work/$name/SHA256SUMS"
}

stage_plugin() {
	name=kubectl-k3snet-$version-$1-$2
	mkdir "$work/$name"
	cp LICENSE "dist/kubectl-$1-$2"/* "$work/$name"
	# kubectl completes a plugin's words through this name. Windows may refuse to unpack a link.
	[ "$1" = windows ] || ln -s kubectl-k3snet "$work/$name/kubectl_complete-k3snet"
}

for target; do
	case $target in
	*/*) stage_plugin "${target%/*}" "${target#*/}" ;;
	*) stage_host "$target" ;;
	esac
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$epoch" -cf "$work/tar" "$name"
	gzip -n <"$work/tar" >"$out/$name.tar.gz"
	echo "wrote $out/$name.tar.gz"
done
