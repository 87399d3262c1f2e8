#!/bin/sh
# Usage: releases.sh [COMMIT...]
# Builds releases from git history, each into bin/releases/COMMIT: its source,
# with its programs in bin/. With no argument it takes those in
# e2e/testdata/releases.txt. One that is there already is kept. The exit status
# is 3 if the history lacks one.
set -eu
cd "$(dirname "$0")/.."
# shellcheck disable=SC2046 # a list of words
[ $# -gt 0 ] || set -- $(grep -v '^#' e2e/testdata/releases.txt)
mkdir -p bin/releases
# Several test programs may ask at once.
exec 9<bin/releases
flock 9

for commit; do
	dir=bin/releases/$commit
	[ ! -d "$dir" ] || continue
	if ! git cat-file -e "$commit^{commit}"; then
		echo "releases.sh: the git history lacks $commit; in a shallow clone, run git fetch --unshallow" >&2
		exit 3
	fi
	echo "Building the release $commit"
	rm -rf "$dir.new"
	mkdir "$dir.new"
	git archive "$commit" | tar -x -C "$dir.new"
	CGO_ENABLED=0 GOWORK=off go build -C "$dir.new" -trimpath -buildvcs=false -ldflags "-s -w -X main.version=$commit" \
		-o bin/ ./plugins/k3snet ./daemon/k3snet-daemon
	mv "$dir.new" "$dir"
done
