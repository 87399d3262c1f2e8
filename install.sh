#!/bin/sh
# Installs k3snet on this host as a systemd service. It runs from a checkout,
# which it builds, or from an unpacked release archive.
set -eu
umask 022

usage() {
	cat <<'END'
Usage: install.sh [--prefix DIR] [--no-start] [-- DAEMON FLAGS...]
       install.sh [--prefix DIR] --uninstall [--force]

  --prefix DIR  where the executables and the unit go (default /usr/local)
  --no-start    write files under the prefix, and change nothing else
  --uninstall   stop the service, clean the node and remove the files
  --force       uninstall even under running pods, or with the API out of reach

Daemon flags are kept for the next run, so an upgrade needs none. The first
run's default is --kubeconfig=/etc/k3snet/kubeconfig.
END
}

fail() {
	printf 'install.sh: %s\n' "$1" >&2
	exit "${2:-1}"
}

prefix=/usr/local start=yes uninstall='' force='' status=0
while [ $# -gt 0 ]; do
	case $1 in
	--prefix)
		[ $# -gt 1 ] || fail '--prefix needs a directory' 2
		prefix=$2
		shift
		;;
	--prefix=*) prefix=${1#*=} ;;
	--no-start) start='' ;;
	--uninstall) uninstall=yes ;;
	--force) force=yes ;;
	-h | --help)
		usage
		exit
		;;
	--)
		shift
		break
		;;
	*) fail "unknown option $1: see --help; flags for the daemon go after --" 2 ;;
	esac
	shift
done

case $prefix in
'' | *[\"\'\\\$]* | *[[:cntrl:]]*) fail 'systemd cannot run a program from a --prefix that is empty or holds a quote, a backslash, a $ or a control character' 2 ;;
/*) ;;
*) prefix=$PWD/$prefix ;;
esac
previous=''
for arg; do
	case $arg in *[[:cntrl:]]*) fail 'a daemon flag holds a control character' 2 ;; esac
	for pair in "$arg" "$previous=$arg"; do
		case ${pair%%=*} in
		-*config | -*-file | -*-conf | -*-dir | -*-path)
			case $pair in *=/* | "${pair%%=*}" | "${pair%%=*}=") ;; *) fail "$pair: the service needs an absolute path" 2 ;; esac
			;;
		esac
	done
	case $arg in *=*) previous='' ;; *) previous=$arg ;; esac
done
if [ "$uninstall" ]; then
	if [ $# -gt 0 ] || [ ! "$start" ]; then
		fail '--uninstall takes neither --no-start nor daemon flags: it uses those of the installation' 2
	fi
elif [ "$force" ]; then
	fail '--force goes with --uninstall' 2
fi

here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
prefix=${prefix%/}
daemon=$prefix/bin/k3snet-daemon
unit=$prefix/lib/systemd/system/k3snet.service
saved=$prefix/lib/k3snet/flags
networkmanager=/etc/NetworkManager/conf.d/k3snet.conf
networkd=/etc/systemd/network/10-k3snet

if [ $# -eq 0 ] && [ -f "$saved" ]; then
	while IFS= read -r arg; do set -- "$@" "$arg"; done <"$saved"
fi
kubeconfig=/etc/k3snet/kubeconfig
[ $# -gt 0 ] || set -- "--kubeconfig=$kubeconfig"
unconfigured=''
if [ "$*" = "--kubeconfig=$kubeconfig" ] && [ ! -e "$kubeconfig" ]; then unconfigured=yes; fi

is_root() { [ "$(id -u)" = 0 ]; }
has_systemd() { [ -d /run/systemd/system ]; }

# The service that systemd knows may come from another prefix.
known='' other=''
if has_systemd; then known=$(systemctl show --value --property=FragmentPath k3snet.service); fi
if [ "$known" ] && [ "$(readlink -m "$known")" != "$(readlink -m "$unit")" ]; then other=$(readlink -m "$known"); fi

# Both managers work on without a reload, and may not be running.
reload_network_managers() {
	for manager in NetworkManager systemd-networkd; do
		if systemctl --quiet is-active "$manager"; then
			systemctl reload "$manager" || echo "Could not reload $manager; the change holds from its next start."
		fi
	done
}

if [ "$uninstall" ]; then
	if [ ! -e "$daemon" ]; then
		echo "k3snet is not installed in $prefix."
		exit
	fi
	if ! is_root; then
		echo 'Not root: removing the files under the prefix only, not links, routes or rules.'
	elif [ "$other" ]; then
		echo "The service comes from $other: removing the files under the prefix only."
	else
		running=''
		if [ "$known" ]; then
			if systemctl --quiet is-active k3snet; then running=yes; fi
			systemctl stop k3snet
		fi
		[ ! "$unconfigured" ] || set --
		if ! "$daemon" uninstall ${force:+--force} "$@"; then
			if [ ! "$force" ]; then
				[ ! "$running" ] || systemctl start k3snet
				fail 'the node is not clean, so k3snet stays installed; --force removes it anyway'
			fi
			status=1
		fi
		if [ "$known" ]; then
			systemctl --quiet disable k3snet
			rm -f "$unit" "$networkmanager" "$networkd.network" "$networkd.link"
			systemctl daemon-reload
			reload_network_managers
		fi
	fi
	rm -f "$unit" "$saved" "$prefix/bin/k3snet" "$daemon"
	[ ! -d "${saved%/*}" ] || rmdir "${saved%/*}"
	[ "$status" = 0 ] || fail 'k3snet is uninstalled, but for what is named above'
	echo 'k3snet is uninstalled.'
	exit
fi

if [ "$start" ] && has_systemd && ! is_root; then
	fail 'starting the service needs root: use sudo, or --no-start'
fi

if [ "$start" ] && [ "$other" ]; then
	fail "k3snet is already installed, as $other: give that --prefix, or uninstall it first"
fi

if [ -f "$here/go.mod" ]; then
	if command -v go >/dev/null; then
		make -s -C "$here" build
	elif [ -x "$here/bin/k3snet-daemon" ]; then
		echo "No Go on PATH: installing what was last built in $here/bin."
	else
		fail 'there is no Go on PATH (sudo may hide it): run "make build" first'
	fi
else
	(cd "$here" && sha256sum --quiet -c SHA256SUMS) || fail 'the archive is damaged: unpack it again'
fi
"$here/bin/k3snet-daemon" version >/dev/null || fail "these executables do not run on $(uname -m): take the archive for it"
# The daemon's own check of its flags, before anything changes.
"$here/bin/k3snet-daemon" install --dry-run "$@" >/dev/null

# put MODE FILE writes its input by rename, which is safe for a running program.
put() {
	mkdir -p "${2%/*}"
	if ! { cat >"$2.new" && chmod "$1" "$2.new" && mv -f "$2.new" "$2"; }; then
		rm -f "$2.new"
		fail "cannot write $2"
	fi
}

# Quotes words for a unit file, where % and $ expand even inside quotes.
quote() { printf '%s\n' "$@" | sed 's/[\\"]/\\&/g; s/[%$]/&&/g; s/.*/ "&"/' | tr -d '\n'; }

put 755 "$prefix/bin/k3snet" <"$here/bin/k3snet"
put 755 "$daemon" <"$here/bin/k3snet-daemon"
printf '%s\n' "$@" | put 600 "$saved"
while IFS= read -r line; do
	case $line in
	ExecStartPre=*) line=ExecStartPre=$(quote "$daemon" install "$@") ;;
	ExecStart=*) line=ExecStart=$(quote "$daemon" "$@") ;;
	esac
	printf '%s\n' "$line"
done <"$here/conf/host/k3snet.service" | put 644 "$unit"
echo "Installed k3snet in $prefix."
[ ! "$unconfigured" ] || echo "There is no $kubeconfig yet, and the daemon cannot work without it: see docs/install.md."

if [ ! "$start" ] || ! has_systemd; then
	[ ! "$start" ] || echo 'systemd is not running here.'
	echo "Nothing was started. The service runs these two commands ($unit):"
	sed -n 's/^ExecStart[a-zA-Z]*=/ /p' "$unit"
	exit
fi

if [ -d "${networkmanager%/*}" ]; then put 644 "$networkmanager" <"$here/conf/host/k3snet-networkmanager.conf"; fi
put 644 "$networkd.network" <"$here/conf/host/10-k3snet.network"
put 644 "$networkd.link" <"$here/conf/host/10-k3snet.link"
reload_network_managers
systemctl --quiet enable "$unit"
systemctl daemon-reload
systemctl restart k3snet || fail 'the service did not start: see "journalctl -u k3snet"'
echo "Started the service. Check it with: $daemon status"
