{{- define "k3snet.monitoringMetadata" -}}
namespace: {{ .root.Release.Namespace }}
labels:
  {{- merge (dict "app.kubernetes.io/name" "k3snet") (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- $metrics := .Values.metrics | default dict }}
{{- if ($metrics.podMonitor).enabled }}
{{- if .Values.hostInstall }}{{ fail "metrics.podMonitor finds pods, and with hostInstall there are none" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: k3snet
  {{- include "k3snet.monitoringMetadata" (dict "root" . "labels" $metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: k3snet
  # The alerts take the job to be named k3snet.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      {{- with $metrics.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      # An instance then has the name by which its peers report it.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if ($metrics.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: k3snet
  {{- include "k3snet.monitoringMetadata" (dict "root" . "labels" $metrics.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if ($metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: k3snet-dashboard
  {{- include "k3snet.monitoringMetadata" (dict "root" . "labels" ($metrics.dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  k3snet.json: |
    {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
