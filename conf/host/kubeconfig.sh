#!/bin/sh
# Prints a kubeconfig for the account in conf/k3snet-host.yaml. Run it where
# kubectl has an administrator's credentials.
set -eu
case $#:${1:-} in
1:https://*[[:space:]\"\\]*) echo 'kubeconfig.sh: the address holds a space, a quote or a backslash' >&2 && exit 2 ;;
1:https://?*) ;;
*) echo 'Usage: kubeconfig.sh https://ADDRESS:PORT (the API server, as the nodes reach it)' >&2 && exit 2 ;;
esac
secret() { kubectl -n kube-system get secret k3snet-host -o "go-template={{with .data}}{{$1}}{{end}}"; }
token=$(secret '.token | base64decode')
ca=$(secret 'index . "ca.crt"')
[ -n "$token" ] || { echo 'kubeconfig.sh: the token has not been issued yet: try again' >&2 && exit 1; }
cat <<END
apiVersion: v1
kind: Config
current-context: k3snet
contexts: [{name: k3snet, context: {cluster: k3snet, user: k3snet}}]
clusters: [{name: k3snet, cluster: {server: "$1", certificate-authority-data: "$ca"}}]
users: [{name: k3snet, user: {token: "$token"}}]
END
