#!/bin/sh
# Usage: as-root.sh COMMAND...
# Runs a command as root, through sudo where needed, and keeps the variables
# that steer the tests.
set -eu
[ "$(id -u)" != 0 ] || exec "$@"
if ! command -v sudo >/dev/null; then
	echo "This needs root, and there is no sudo: $*" >&2
	exit 1
fi
for name in PATH CI CGO_ENABLED GOFLAGS GOPROXY $(env | sed -n 's/^\(K3SNET_[A-Z_]*\)=.*/\1/p'); do
	if value=$(printenv "$name"); then
		set -- "$name=$value" "$@"
	fi
done
exec sudo env "$@"
