#!/bin/sh
# Process 1 of a cluster's node, in new PID, mount, IPC and cgroup namespaces.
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

containerd --config /run/lab/containerd.toml --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do
	kill -0 $!
	sleep 0.1
done
kubelet --config /run/lab/kubelet.yaml --kubeconfig "$NODE_KUBECONFIG" --node-ip "$NODE_IP" &
wait $!
