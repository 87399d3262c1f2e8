image:
  # No image is published. This is the name that `make image` gives: load the
  # archive on every node, or push it and name your registry here.
  repository: localhost/k3snet
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., as `make image` prints it. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's versioned file, less apiVersion and kind. Every key in
# docs/configuration.md can go here. Mounts and rights follow from it:
# `backend: wireguard` adds /dev/net/tun, `fastPath: true` adds BPF and PERFMON,
# and `cni.binDir` and `cni.confDir` move the host paths.
# `networkPolicy: true` adds the right to read Pods, Namespaces and policies.
# If that key is not given, an installation turns it on (but not with
# k3sDataDir or hostInstall), and an upgrade leaves it as it is. The keys that
# `migrate` has set stay as they are too, unless they are given here.
config:
  mode: k3snet
  # backend: vxlan
  hostPortAddresses: [all]

# The API server's address, such as https://10.0.0.1:6443, for nodes with no
# kube-proxy or no default route. The in-cluster credentials stay in use.
kubeAPIURL: ""

# Node-specific flags for the installer and the daemon, such as --iface=eth1.
args: []

# Further variables for both, as in a container's `env`.
extraEnv: []

# A conflist to use in place of the generated one.
conflist: ""

wireguard:
  # Mount /dev/net/tun, for kernels with no WireGuard of their own.
  userspaceFallback: true
  # A Secret in the release's namespace whose key `psk` is the preshared key.
  pskSecret: ""

bgp:
  # A Secret in the release's namespace whose key `password` is that of the BGP
  # sessions. The other settings are under config.bgp.
  passwordSecret: ""

# Let the init container load br_netfilter, which takes SYS_MODULE.
loadModules: true

# Let the daemon write a CNI configuration directory that is not root's, as
# on nodes set up by kubespray. This takes DAC_OVERRIDE.
dacOverride: false

# To take over from k3s's own flannel: k3s's data directory, which is
# /var/lib/rancher/k3s unless you moved it. The check then reads its conflists.
k3sDataDir: ""

# Confine each daemon to its own Node. Needs Kubernetes 1.30 or later.
admissionPolicy: true

# Render only an account and its rights, for daemons installed by install.sh.
hostInstall: false

metrics:
  # Serve /metrics beyond loopback, on a port named `metrics`: on all of the
  # node's addresses, or on those in config.metrics.bind. There is no login.
  enabled: false
  # For the Prometheus Operator. The PodMonitor implies `enabled` above.
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s
  prometheusRule:
    enabled: false
    labels: {}
  # dashboard.json in a ConfigMap, with the label that Grafana's sidecar seeks.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

test:
  # Flags of smoke-test for `helm test`, such as --egress=example.com:443.
  args: []

resources:
  requests:
    cpu: 50m
    memory: 50Mi
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}
maxUnavailable: 1
