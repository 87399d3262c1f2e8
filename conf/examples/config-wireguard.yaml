# Dual-stack pods, encrypted between nodes that reach each other by their
# external addresses.
apiVersion: k3snet.io/v1alpha1
kind: DaemonConfiguration
backend: wireguard
clusterCIDRs: [10.42.0.0/16, "fd00:42::/56"]
externalIP: true
masquerade:
  ipv6: true
