#!/bin/sh
# Usage: dist.sh VERSION ARCH...
# Packs the executables in dist/linux-ARCH into release archives.
set -eu
umask 022
version=$1
shift
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for arch; do
	name=k3snet-$version-linux-$arch
	mkdir -p "$work/$name/bin"
	cp "dist/linux-$arch/k3snet" "dist/linux-$arch/k3snet-daemon" "$work/$name/bin"
	cp -R LICENSE "dist/linux-$arch/THIRD-PARTY-LICENSES" install.sh conf docs "$work/$name"
	[ ! -f README.md ] || cp README.md "$work/$name"
	(cd "$work/$name" && find . -type f | LC_ALL=C sort | xargs sha256sum) >"$work/sums"
	mv "$work/sums" "$work/$name/SHA256SUMS"
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$epoch" -cf "$work/tar" "$name"
	gzip -n <"$work/tar" >"dist/$name.tar.gz"
	echo "wrote dist/$name.tar.gz"
done
cd dist
sha256sum "k3snet-$version"-linux-*.tar.gz >SHA256SUMS
