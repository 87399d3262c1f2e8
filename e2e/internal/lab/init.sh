#!/bin/sh
# Usage: init.sh kubelet|systemd
# Process 1 of a node, in new PID, mount, IPC and cgroup namespaces.
set -eu
mount --make-rprivate /
mount -t proc proc /proc

# Only net/ is the node's own. The kubelet insists on six of the machine's
# settings, so it is shown files that hold what it wants.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
	kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
	file=$(mktemp /run/lab/sysctl.XXXXXX)
	echo "${setting#*=}" >"$file"
	mount --bind "$file" "/proc/sys/${setting%=*}"
done

mount -o remount,bind,ro /sys

if [ "$1" = systemd ]; then
	# systemd sees only the units below, and cannot write to the machine's
	# files. Given cgroups v1 it would mount more hierarchies, machine-wide.
	mount -t cgroup2 cgroup /sys/fs/cgroup
	for dir in /tmp /usr/local /etc/systemd; do mount -t tmpfs -o mode=755 tmpfs $dir; done
	for device in /dev/console /dev/kmsg /dev/tty0; do
		[ ! -e $device ] || mount --bind /dev/null $device
	done
	mount -o remount,bind,ro /
	mkdir -p /run/lab/units/service.d /run/lab/generators /etc/systemd/system
	for target in sysinit basic multi-user shutdown; do echo '[Unit]' >/run/lab/units/$target.target; done
	printf '[Service]\nStandardOutput=append:/var/log/services.log\n' >/run/lab/units/service.d/log.conf
	exec env -i container=lab SYSTEMD_GENERATOR_PATH=/run/lab/generators \
		SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system:/run/lab/units \
		/lib/systemd/systemd --system --unit=multi-user.target
fi

mount -t tmpfs tmpfs /sys/fs/cgroup
echo "$CGROUPS" | while read -r type dir options; do
	mkdir -p "$dir"
	mount -t "$type" -o "$options" cgroup "$dir"
done
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
	# In cgroups v2 a group holds either processes or controlled children.
	mkdir /sys/fs/cgroup/init
	echo 1 >/sys/fs/cgroup/init/cgroup.procs
	sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

if [ "$HIDE_IPTABLES" = true ]; then
	for program in xtables-nft-multi xtables-legacy-multi nft; do
		mount --bind /dev/null "$(command -v "$program")"
	done
fi
mount --make-rshared /

containerd --config /run/lab/containerd.toml 2>&1 | grep --line-buffered -v 'level=\(info\|warn\)' &
until [ -S /run/containerd/containerd.sock ]; do
	kill -0 $!
	sleep 0.1
done
# The kubelet gives up on faults that pass, and counts on its service manager to start it again.
for _ in 1 2 3; do
	kubelet --config /run/lab/kubelet.yaml --kubeconfig "$NODE_KUBECONFIG" --node-ip "$NODE_IP" 2>&1 || echo "the kubelet ended with $?"
	sleep 1
done | grep --line-buffered -v ^I &
wait $!
