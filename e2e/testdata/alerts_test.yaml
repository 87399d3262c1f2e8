# For "promtool test rules". Node a is healthy, b has every fault that leaves
# it ready, c is not ready, and d does not answer. x is cut off, and blames the others.
rule_files: [../../conf/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="k3snet", instance="a"}', values: 1x40}
      - {series: 'up{job="k3snet", instance="d"}', values: 0x40}
      - {series: 'up{job="other", instance="e"}', values: 0x40}
      - {series: 'k3snet_ready{job="k3snet", instance="a"}', values: 1x40}
      - {series: 'k3snet_ready{job="k3snet", instance="b"}', values: 1x40}
      - {series: 'k3snet_ready{job="k3snet", instance="c"}', values: 0x40}
      - {series: 'k3snet_condition{job="k3snet", instance="a", name="NodeList"}', values: 1x40}
      - {series: 'k3snet_condition{job="k3snet", instance="b", name="NodeList"}', values: 0x40}
      - {series: 'k3snet_condition{job="k3snet", instance="b", name="PeerProbes"}', values: 0x40}
      - {series: 'k3snet_condition{job="k3snet", instance="c", name="Tunnels"}', values: 0x40}
      - {series: 'k3snet_peers{job="k3snet", instance="a", state="ok"}', values: 3x40}
      - {series: 'k3snet_peers{job="k3snet", instance="a", state="skipped"}', values: 0x40}
      - {series: 'k3snet_peers{job="k3snet", instance="b", state="waiting"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="a", peer="x", state="blocked"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="b", peer="x", state="blocked"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="c", peer="x", state="blocked"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="a", state="blocked"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="b", state="blocked"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="b", peer="c", state="mtu"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="b", peer="d", state="down"}', values: 1x40}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="c", peer="d", state="down"}', values: 1x40}
      - {series: 'k3snet_addresses_used{job="k3snet", instance="a", cidr="x"}', values: 110x40}
      - {series: 'k3snet_addresses_free{job="k3snet", instance="a", cidr="x"}', values: 143x40}
      - {series: 'k3snet_addresses_used{job="k3snet", instance="b", cidr="y"}', values: 240x40}
      - {series: 'k3snet_addresses_free{job="k3snet", instance="b", cidr="y"}', values: 13x40}
      - {series: 'k3snet_repairs_total{job="k3snet", instance="a", kind="lease"}', values: 0+5x40}
      - {series: 'k3snet_repairs_total{job="k3snet", instance="a", kind="route"}', values: 0 3x39}
      - {series: 'k3snet_repairs_total{job="k3snet", instance="b", kind="route"}', values: 0+5x40}
      - {series: 'k3snet_dropped_packets_total{job="k3snet", instance="a", kind="invalid"}', values: 0+5x40}
      - {series: 'k3snet_dropped_packets_total{job="k3snet", instance="b", kind="vxlan-stranger"}', values: 0+5x40}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname, instance, peer) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="K3snetDaemonDown", instance="d"}', value: 1}
          - {labels: '{alertname="K3snetNotReady", instance="c"}', value: 1}
          - {labels: '{alertname="K3snetConditionFailing", instance="b"}', value: 1}
          - {labels: '{alertname="K3snetPeersBlocked", peer="x"}', value: 1}
          - {labels: '{alertname="K3snetLargePacketsLost", peer="c"}', value: 1}
          - {labels: '{alertname="K3snetPeersUnrouted"}', value: 1}
          - {labels: '{alertname="K3snetPeersUnrouted", peer="d"}', value: 1}
          - {labels: '{alertname="K3snetAddressesNearlyExhausted", instance="b"}', value: 1}
          - {labels: '{alertname="K3snetRepeatedRepairs", instance="b"}', value: 1}
          - {labels: '{alertname="K3snetTrafficRefused", instance="b"}', value: 1}
  - name: one of three nodes is cut off
    interval: 1m
    input_series:
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="a", peer="x", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="b", peer="x", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="a", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="b", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="a", peer="x", state="mtu"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="b", peer="x", state="mtu"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="a", state="mtu"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="b", state="mtu"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, peer) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="K3snetPeersBlocked", peer="x"}', value: 1}
          - {labels: '{alertname="K3snetLargePacketsLost", peer="x"}', value: 1}
  - name: two nodes blame each other
    interval: 1m
    input_series:
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="a", peer="x", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="a", state="blocked"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="a", peer="x", state="mtu"}', values: 1x10}
      - {series: 'k3snet_peer_unreachable{job="k3snet", instance="x", peer="a", state="mtu"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, peer) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="K3snetPeersBlocked", peer="a"}', value: 1}
          - {labels: '{alertname="K3snetPeersBlocked", peer="x"}', value: 1}
          - {labels: '{alertname="K3snetLargePacketsLost", peer="a"}', value: 1}
          - {labels: '{alertname="K3snetLargePacketsLost", peer="x"}', value: 1}
