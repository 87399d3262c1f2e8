#!/bin/sh
# Usage: release.sh VERSION IMAGE
# Completes dist/release, where "make release" has put the image and the archives,
# with a chart and manifests that run IMAGE, and the checksums of it all.
set -eu
version=$1 image=$2 out=dist/release
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A chart's version must be a semantic one, which a bare commit is not.
chart_version=${version#v}
if ! echo "$chart_version" | grep -Eq '^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$'; then
	chart_version=0.0.0-g$(printf %s "$version" | tr -c '0-9A-Za-z' -)
fi
cp -R conf/chart "$work/chart"
sed "s|^  repository: .*|  repository: ${image%:*}|" conf/chart/values.yaml >"$work/chart/values.yaml"
helm package "$work/chart" --version "$chart_version" --app-version "${image##*:}" --destination "$out" >/dev/null
scripts/manifests.sh "$out" "$out/k3snet-$chart_version.tgz"

cd "$out"
sha256sum -- * >"$work/sums"
cp "$work/sums" SHA256SUMS
echo "wrote $out:"
ls
