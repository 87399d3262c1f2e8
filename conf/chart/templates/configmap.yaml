{{- if not .Values.hostInstall -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "k3snet.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- include "k3snet.config" . | nindent 4 }}
  {{- with .Values.conflist }}
  conflist: {{ quote . }}
  {{- end }}
{{- end }}
