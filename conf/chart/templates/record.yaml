{{- if and (not .Values.hostInstall) (include "k3snet.online" .) }}
{{- $manifest := list }}
{{- range list "policy.yaml" "rbac.yaml" "configmap.yaml" "daemonset.yaml" }}
{{- $manifest = append $manifest (include (print $.Template.BasePath "/" .) $) }}
{{- end -}}
# `helm uninstall` leaves k3snet's routes, rules and files on the nodes. As a
# hook this Secret stays too, and tells `kubectl k3snet uninstall` how they were made.
apiVersion: v1
kind: Secret
metadata:
  name: k3snet-uninstall
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: k3snet
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
data:
  manifest: {{ join "\n---\n" $manifest | b64enc }}
{{- end }}
