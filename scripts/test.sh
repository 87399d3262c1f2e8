#!/bin/sh
# The body of "make test". What cannot be had is left out and named at the end;
# with CI=true that is a failure.
set -eu
cd "$(dirname "$0")/.."
export K3SNET_BIN="$PWD/bin" K3SNET_LEFT_OUT="$PWD/bin/left-out"
: >"$K3SNET_LEFT_OUT"

leave_out() {
	if [ "${CI:-}" = true ]; then
		echo "In CI nothing may be left out, but $1." >&2
		exit 1
	fi
	echo "left out, $1" >>"$K3SNET_LEFT_OUT"
}

# Vet is part of "make lint"; here it would analyse every dependency twice more.
set -- -count=1 -vet=off -run "${RUN:-.}"
# Only the test binaries run as root; compiling stays with the caller.
if scripts/as-root.sh true 2>/dev/null; then
	set -- "$@" -exec "'$PWD/scripts/as-root.sh'"
	scripts/tools.sh lab reach kubernetes cluster policy bpf vm alerts old-iptables ${RACE:+race} || leave_out "some tools could not be installed (see above)"
else
	leave_out "there is no root: no tool was installed, and no test made a namespace or sent a packet"
fi

status=0
# The lab has no network, and a release may need modules that today's code does not.
# Where the history is missing, the tests that need it say so.
scripts/releases.sh || [ $? = 3 ] || status=1

echo "Unit tests${RACE:+, with the race detector}"
tested() { go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' "$1"; }
units=$(tested ./... | grep -v '/e2e')
# shellcheck disable=SC2086 # a list of words
if [ -n "${RACE:-}" ]; then
	CGO_ENABLED=1 go test -race "$@" $units || status=1
	export K3SNET_RACE_DAEMON="$PWD/bin/race/k3snet-daemon"
	CGO_ENABLED=1 go build -race -o "$K3SNET_RACE_DAEMON" ./daemon/k3snet-daemon
else
	go test "$@" $units || status=1
fi

echo "Lab tests${RACE:+, with the race detector in the daemon} (some minutes)"
# Lab tests mostly wait, so more run at once than there are cores.
# shellcheck disable=SC2046 # a list of words
{ go test "$@" -p 1 -parallel "${PARALLEL:-$(($(nproc) * 2))}" -timeout 40m $(tested ./e2e/...) || echo FAIL; } 2>&1 | tee bin/lab.log

cat "$K3SNET_LEFT_OUT"
if grep -q '^FAIL' bin/lab.log; then
	status=1
	echo "What failed, without the programs' logs (all is in bin/lab.log):"
	awk '/^ *--- FAIL/ { logs = 0 } /^ *(process|api)\.go:/ { logs = 1 } /^(ok|FAIL)/ { next } !logs' bin/lab.log | cut -c1-400 | tail -n 60
fi
exit $status
