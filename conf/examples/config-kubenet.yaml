# As kubenet in a cloud: the network routes each pod range to its node, and
# private destinations see the pods' own addresses.
apiVersion: k3snet.io/v1alpha1
kind: DaemonConfiguration
backend: external
bridge: cbr0
hairpinMode: promiscuous-bridge
masquerade:
  nonMasqueradeCIDRs: [10.0.0.0/8]
