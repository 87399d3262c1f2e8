#!/bin/sh
# Usage: manifests.sh [DIR [CHART]]
# Renders the manifests into DIR (default conf) from CHART (default conf/chart).
set -eu
out=${1:-conf} chart=${2:-conf/chart}

# render FILE PURPOSE HELM-ARGUMENTS...
render() {
	file=$1 purpose=$2
	shift 2
	body=$(helm template k3snet "$chart" --namespace kube-system "$@")
	{
		echo "# $purpose"
		echo '# Generated from conf/chart by "make manifests".'
		# Versions of Helm differ in their blank lines.
		printf '%s\n' "$body" | sed '/^# Source: /d; /^ *$/d'
	} >"$out/$file"
}

render k3snet.yaml 'k3snet, for kubectl apply. "helm install --take-ownership --server-side=false" adopts it. See docs/install.md.'
# Only a release has this one. ServiceLB's ports must answer on 127.0.0.1.
[ $# -lt 2 ] || render k3snet-k3s.yaml "k3snet, for k3s's server/manifests. See docs/install.md." --set config.hostPortLoopback=true
render k3snet-host.yaml 'The account of daemons installed by install.sh. See docs/install.md.' --set hostInstall=true
render k3snet-host-policy.yaml 'In place of k3snet-host.yaml, for daemons that run with --network-policy.' \
	--set hostInstall=true,config.networkPolicy=true
