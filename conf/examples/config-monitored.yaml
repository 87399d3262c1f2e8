# Metrics for a Prometheus on the management network, and host ports on each
# node's primary addresses and on a range of floating ones.
apiVersion: k3snet.io/v1alpha1
kind: DaemonConfiguration
metrics:
  bind: [192.0.2.0/24, "2001:db8::/64"]
hostPortAddresses: [primary, 198.51.100.0/28]
