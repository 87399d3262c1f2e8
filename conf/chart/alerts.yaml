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
          description: Run kubectl k3snet doctor, or k3snet-daemon doctor on the node.

      # The peers have rules of their own, which do not fire once for every
      # other node.
      - alert: K3snetConditionFailing
        expr: k3snet_condition{name!~"Peers|PeerProbes"} == 0 unless on (job, instance) k3snet_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The condition {{ $labels.name }} fails on {{ $labels.instance }}.
          description: kubectl k3snet status, or k3snet-daemon status on the node, gives the reason and the advice.

      # A node that is cut off blames its peers too. So a peer is named only if it
      # has more than half as many complaints as the peer with the most.
      - alert: K3snetPeersBlocked
        expr: >-
          count by (job, peer) (k3snet_peer_unreachable{state="blocked"})
          > on (job) group_left max by (job) (count by (job, peer) (k3snet_peer_unreachable{state="blocked"})) / 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.peer }} is up, but {{ $value }} nodes cannot reach its pods.'
          description: The tunnel's port is blocked, or a route is missing. Run kubectl k3snet doctor.

      - alert: K3snetLargePacketsLost
        expr: >-
          count by (job, peer) (k3snet_peer_unreachable{state="mtu"})
          > on (job) group_left max by (job) (count by (job, peer) (k3snet_peer_unreachable{state="mtu"})) / 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} nodes lose large packets on the way to {{ $labels.peer }}.'
          description: kubectl k3snet doctor gives the MTU that works.

      # Peers that wait for their first start are counted, but not named.
      - alert: K3snetPeersUnrouted
        expr: >-
          count by (job, state, peer) (k3snet_peer_unreachable{state=~"down|skipped"})
          or count by (job, state) (k3snet_peers{state="waiting"} > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} nodes see {{ or $labels.peer "a peer" }} in state {{ $labels.state }}.'
          description: kubectl k3snet status gives the reason.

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
