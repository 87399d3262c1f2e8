#!/bin/sh
# Usage: manifests.sh [DIR]
# Renders the manifests from the chart into DIR (default conf).
set -eu
out=${1:-conf}

# render FILE PURPOSE HELM-ARGUMENTS...
render() {
	file=$1 purpose=$2
	shift 2
	body=$(helm template k3snet conf/chart --namespace kube-system "$@")
	{
		echo "# $purpose"
		echo '# Generated from conf/chart by "make manifests".'
		# Versions of Helm differ in their blank lines.
		printf '%s\n' "$body" | sed '/^# Source: /d; /^ *$/d'
	} >"$out/$file"
}

render k3snet.yaml 'k3snet, for kubectl apply. See docs/install.md.'
render k3snet-host.yaml 'The account of daemons installed by install.sh. See docs/install.md.' --set hostInstall=true
render k3snet-host-policy.yaml 'In place of k3snet-host.yaml, for daemons that run with --network-policy.' \
	--set hostInstall=true,config.networkPolicy=true
