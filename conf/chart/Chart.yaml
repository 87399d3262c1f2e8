apiVersion: v2
name: k3snet
description: Pod network for Kubernetes and k3s
type: application
version: 0.1.0
appVersion: 0.1.0
