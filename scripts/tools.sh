#!/bin/sh
# Usage: tools.sh GROUP...
# Installs the programs of each group that are not on PATH: Debian's packages
# through apt, and conda-forge's through micromamba into .tools/. It gets what
# it can, and fails if anything is still missing.
set -u
cd "$(dirname "$0")/.." || exit
PATH=$PATH:$PWD/.tools/bin:/usr/sbin:/sbin
debs='' condas='' kernels='' image='' promtool='' old_iptables='' old_kernel='' crd='' routers='' status=0

have() { command -v "$1" >/dev/null || [ -e "$1" ]; }
# deb and conda take a program or an absolute path, and the package that has it.
deb() { have "$1" || debs="$debs $2"; }
conda() { have "$1" || condas="$condas $2"; }
lack() {
	echo "tools.sh: cannot get $*" >&2
	status=1
}

for group; do
	case $group in
	demo)
		deb ip iproute2
		deb nsenter util-linux
		deb ping iputils-ping
		;;
	lab)
		deb ip iproute2
		deb nft nftables
		deb iptables-legacy iptables
		deb ipset ipset
		deb conntrack conntrack
		deb ethtool ethtool
		deb ping iputils-ping
		deb strace strace
		deb /usr/lib/cni/bridge containernetworking-plugins
		;;
	kubernetes)
		conda etcd etcd
		conda kube-apiserver kubernetes-server=1.34
		;;
	cluster)
		deb containerd containerd
		deb runc runc
		deb /lib/systemd/systemd systemd
		deb /usr/share/doc/busybox-static busybox-static
		deb /usr/share/keyrings/debian-archive-keyring.gpg debian-archive-keyring
		conda kubelet kubernetes-node=1.34
		conda kubectl kubernetes-client=1.34
		conda helm kubernetes-helm
		[ -d ".tools/debs/$(go env GOARCH)" ] || image=yes
		;;
	chart)
		conda helm kubernetes-helm
		;;
	cross)
		deb qemu-aarch64-static qemu-user-static
		deb /usr/share/keyrings/debian-archive-keyring.gpg debian-archive-keyring
		;;
	bpf)
		deb clang clang
		deb llvm-strip llvm
		deb /usr/include/bpf/bpf_helpers.h libbpf-dev
		;;
	vm)
		deb qemu-system-x86_64 qemu-system-x86
		deb /usr/share/doc/busybox-static busybox-static
		deb depmod kmod
		deb ipvsadm ipvsadm
		deb /etc/protocols netbase
		[ -d .tools/kernel ] || kernels="$kernels kernel=linux-image-cloud-amd64"
		;;
	nics)
		deb depmod kmod
		[ -d .tools/kernel-generic ] || kernels="$kernels kernel-generic=linux-image-amd64"
		;;
	old-kernel)
		deb depmod kmod
		deb /usr/share/keyrings/debian-archive-keyring.gpg debian-archive-keyring
		[ -d .tools/kernel-5.10 ] || old_kernel=yes
		;;
	alerts)
		have promtool || have .tools/promtool || promtool=prometheus
		;;
	old-iptables)
		deb /usr/share/keyrings/debian-archive-keyring.gpg debian-archive-keyring
		[ -d .tools/iptables-1.8.7 ] || old_iptables=yes
		;;
	policy)
		[ -s .tools/clusternetworkpolicies.yaml ] || crd=yes
		;;
	reach)
		deb ddsperf cyclonedds-tools
		[ -d .tools/routers ] || routers='frr bird2'
		;;
	race)
		deb gcc gcc
		deb /usr/include/stdlib.h libc6-dev
		;;
	lint)
		deb shellcheck shellcheck
		conda golangci-lint golangci-lint=2.12
		;;
	*)
		echo "tools.sh: there is no group $group" >&2
		exit 2
		;;
	esac
done

# quietly shows the end of a command's output if it fails.
quietly() {
	output=$("$@" 2>&1) && return
	printf '%s\n' "$output" | tail -n 15 >&2
	return 1
}

apt_get() { quietly scripts/as-root.sh env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 "$@"; }

# The kernel is only unpacked, for qemu: the machine must never boot it.
unpack_kernel() (
	package=$(apt-cache depends "$2" | sed -n 's/^ *Depends: \(linux-image-[0-9].*\)/\1/p')
	[ -n "$package" ] || exit
	rm -rf .tools/kernel.new
	mkdir -p .tools/kernel.new && cd .tools/kernel.new || exit
	quietly apt-get download "$package" && dpkg -x ./*.deb . && rm ./*.deb &&
		quietly depmod -b . "${package#linux-image-}" && mv ../kernel.new "../$1"
)

# Installing Debian's package would start a Prometheus server.
unpack_promtool() (
	rm -rf .tools/promtool.new
	mkdir -p .tools/promtool.new && cd .tools/promtool.new || exit
	# Later releases give it a package of its own.
	package=$promtool
	! apt-cache show promtool 2>/dev/null | grep -q '^Version' || package=promtool
	quietly apt-get download "$package" && dpkg -x ./*.deb . && mv usr/bin/promtool .. && cd .. && rm -r promtool.new
)

# Installing these would start them. Their libraries are unpacked beside them.
unpack_routers() (
	rm -rf .tools/routers.new
	mkdir -p .tools/routers.new && cd .tools/routers.new || exit
	# shellcheck disable=SC2086 # a list of words
	missing=$(apt-get install --simulate --no-install-recommends $routers | sed -n 's/^Inst \(lib[^ ]*\) .*/\1/p')
	# shellcheck disable=SC2086
	quietly apt-get download $routers $missing || exit
	for package in ./*.deb; do
		dpkg -x "$package" . || exit
	done
	rm ./*.deb && mv ../routers.new ../routers
)

# Debian 11's packages come from the mirror that apt already uses, through lists
# of their own, so that nothing of that release can ever be installed.
# enter_bullseye makes a folder with those lists, for "bullseye apt-get ..." to use.
enter_bullseye() {
	# shellcheck disable=SC2016 # apt fills it in
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
	[ -n "$mirror" ] || return
	rm -rf "$1"
	mkdir -p "$1/apt/partial" && cd "$1" || return
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bullseye main" >sources.list
	quietly bullseye apt-get update
}

bullseye() {
	"$@" -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null -o "Dir::State::Lists=$PWD/apt" \
		-o "Dir::Cache=$PWD/apt" -o Dir::State::Status=/dev/null -o Acquire::Languages=none
}

unpack_bullseye() {
	quietly bullseye apt-get download "$@" || return
	for file in ./*.deb; do
		dpkg -x "$file" . || return
	done
	rm -r apt sources.list ./*.deb
}

unpack_old_iptables() (
	enter_bullseye .tools/iptables.new && unpack_bullseye iptables libxtables12 && mv ../iptables.new ../iptables-1.8.7
)

unpack_old_kernel() (
	enter_bullseye .tools/kernel-5.10.new || exit
	package=$(bullseye apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-[0-9].*\)/\1/p')
	unpack_bullseye "$package" && quietly depmod -b . "${package#linux-image-}" && mv ../kernel-5.10.new ../kernel-5.10
)

# The conformance suite's go.mod names the version, and its go.sum vouches for it.
copy_crd() (
	module=sigs.k8s.io/network-policy-api
	quietly go -C e2e/conformance/suite mod download $module || exit
	dir=$(go -C e2e/conformance/suite list -m -f '{{.Dir}}' $module)
	mkdir -p .tools && cat "$dir"/config/crd/experimental/*_clusternetworkpolicies.yaml >.tools/clusternetworkpolicies.yaml
)

if [ -n "$routers$debs$kernels$promtool$old_iptables$old_kernel" ] && have apt-get; then
	apt_get update
fi
if [ -n "$debs" ]; then
	echo "Installing with apt:$debs"
	# shellcheck disable=SC2086 # a list of words
	{ have apt-get && apt_get install -y --no-install-recommends $debs; } || lack "these Debian packages:$debs"
fi
for kernel in $kernels; do
	echo "Unpacking Debian's kernel into .tools/${kernel%=*}"
	{ have apt-get && unpack_kernel "${kernel%=*}" "${kernel#*=}"; } || lack "Debian's ${kernel#*=}"
done
if [ -n "$old_kernel" ]; then
	echo "Unpacking Debian 11's kernel into .tools/kernel-5.10"
	{ have apt-get && unpack_old_kernel; } || lack "Debian 11's kernel"
fi
if [ -n "$promtool" ]; then
	echo "Unpacking Debian's promtool into .tools"
	{ have apt-get && unpack_promtool; } || lack "promtool, from Debian's $promtool"
fi
if [ -n "$old_iptables" ]; then
	echo "Unpacking Debian 11's iptables into .tools/iptables-1.8.7"
	{ have apt-get && unpack_old_iptables; } || lack "Debian 11's iptables"
fi
if [ -n "$routers" ]; then
	echo "Unpacking Debian's FRR and BIRD into .tools/routers"
	{ have apt-get && unpack_routers; } || lack "Debian's $routers"
fi
if [ -n "$crd" ]; then
	copy_crd || lack "the CRD of ClusterNetworkPolicy"
fi
if [ -n "$image" ]; then
	make -s debs || lack "Debian's packages for the image"
fi
if [ -n "$condas" ] && ! have micromamba; then
	lack "these conda-forge packages without micromamba; install it, or put their programs on PATH:$condas"
elif [ -n "$condas" ]; then
	echo "Installing with micromamba into .tools:$condas"
	verb=create
	[ ! -d .tools/conda/conda-meta ] || verb=install
	# shellcheck disable=SC2086 # a list of words
	if quietly micromamba $verb -y -p "$PWD/.tools/conda" --override-channels -c conda-forge $condas; then
		ln -sfn conda/bin .tools/bin
	else
		lack "these conda-forge packages:$condas"
	fi
fi
exit $status
