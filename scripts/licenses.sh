#!/bin/sh
# Usage: licenses.sh PACKAGE...
# Prints the licences of Go and of every module in those executables.
set -eu
modules=$(go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}' "$@")
printf '%s\n' "go $(go env GOROOT)" "$modules" | LC_ALL=C sort -u | while read -r module dir; do
	for file in "$dir"/LICEN[CS]E* "$dir"/COPYING* "$dir"/NOTICE*; do
		[ -f "$file" ] || continue
		printf '==== %s: %s\n\n' "$module" "${file##*/}"
		cat "$file"
		echo
	done
done
