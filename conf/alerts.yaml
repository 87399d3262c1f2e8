# Prometheus alert rules for k3snet; see docs/monitoring.md. They take the
# scrape job to be named k3snet.
groups:
  - name: k3snet
    rules:
      - alert: K3snetDaemonDown
        expr: up{job="k3snet"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The k3snet daemon on {{ $labels.instance }} does not answer.
          description: Faults on the node are not repaired, and new nodes get no route from it. Read the daemon's log.

      - alert: K3snetNotReady
        expr: k3snet_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} cannot serve pods.'
          description: Run k3snet-daemon doctor on the node.

      # The peers have rules of their own, which do not fire once for every
      # other node.
      - alert: K3snetConditionFailing
        expr: k3snet_condition{name!~"Peers|PeerProbes"} == 0 unless on (job, instance) k3snet_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The condition {{ $labels.name }} fails on {{ $labels.instance }}.
          description: k3snet-daemon status on the node gives the reason and the advice.

      - alert: K3snetPeersBlocked
        expr: count by (job) (k3snet_peers{state="blocked"} > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} nodes see a peer that is up, but whose pods they cannot reach.'
          description: The tunnel's port is blocked, or a route is missing. Run k3snet-daemon doctor on one of them.

      - alert: K3snetLargePacketsLost
        expr: count by (job) (k3snet_peers{state="mtu"} > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} nodes lose large packets on the way to a peer.'
          description: k3snet-daemon doctor on one of them gives the MTU that works.

      - alert: K3snetPeersUnrouted
        expr: count by (job, state) (k3snet_peers{state=~"down|skipped|waiting"} > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} nodes have a peer in state {{ $labels.state }}.'
          description: k3snet-daemon status on one of them names the peer and the reason.

      - alert: K3snetAddressesNearlyExhausted
        expr: k3snet_addresses_free / (k3snet_addresses_free + k3snet_addresses_used) <= 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth or less of {{ $labels.cidr }} is free on {{ $labels.instance }}.
          description: Run fewer pods on the node, or give nodes larger pod ranges.

      - alert: K3snetRepeatedRepairs
        expr: increase(k3snet_repairs_total{kind!="lease"}[15m]) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Another program keeps changing k3snet's {{ $labels.kind }} state on {{ $labels.instance }}.
          description: Look for another pod network, a network manager or a firewall manager.

      - alert: K3snetTrafficRefused
        expr: rate(k3snet_dropped_packets_total{kind=~"vxlan-stranger|vxlan-from-pod"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} keeps dropping packets of kind {{ $labels.kind }}.'
          description: A node sends from an address that it has not published, or someone forges tunnel traffic. k3snet-daemon doctor lists the strangers.
