{{/* Helm 4 reads a log for every test hook, by its name, so all have the pod's. */}}
{{- define "k3snet.testMetadata" -}}
name: k3snet-test
labels:
  app.kubernetes.io/name: k3snet-test
annotations:
  helm.sh/hook: test
{{- end }}

{{- define "k3snet.testRights" -}}
{{ include "k3snet.testMetadata" . }}
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- /* Piped to kubectl, `helm template` would make these rights last. */ -}}
{{- if and (not .Values.hostInstall) (include "k3snet.online" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "k3snet.testRights" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "k3snet.testRights" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "k3snet.testRights" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get], resourceNames: [k3snet]}
  - {apiGroups: [""], resources: [pods, services], verbs: [create, list, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, list, delete]}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  {{- include "k3snet.testRights" $ | nindent 2 }}
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: k3snet-test}
subjects:
  - {kind: ServiceAccount, name: k3snet-test, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "k3snet.testMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # It has to reach the API while the pod network is broken.
  hostNetwork: true
  dnsPolicy: Default
  restartPolicy: Never
  serviceAccountName: k3snet-test
  nodeSelector:
    {{- toYaml .Values.nodeSelector | nindent 4 }}
  {{- with (.Values.affinity).nodeAffinity }}
  affinity:
    nodeAffinity:
      {{- toYaml . | nindent 6 }}
  {{- end }}
  # The taints that evict, which dead nodes carry, are not tolerated.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: smoke-test
      {{- include "k3snet.image" . | nindent 6 }}
      args:
        {{- concat (list "smoke-test" (print "--namespace=" .Release.Namespace)) ((.Values.test).args | default list) | toYaml | nindent 8 }}
      {{- with .Values.kubeAPIURL }}
      {{- $url := urlParse . }}
      env:
        - {name: KUBERNETES_SERVICE_HOST, value: {{ quote $url.hostname }}}
        - {name: KUBERNETES_SERVICE_PORT, value: {{ regexFind `:\d+$` $url.host | trimPrefix ":" | default "443" | quote }}}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
{{- end }}
