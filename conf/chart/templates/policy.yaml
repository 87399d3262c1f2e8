{{- if .Values.admissionPolicy }}
{{- $prefix := dig "annotationPrefix" "flannel.alpha.coreos.com" .Values.config | trim }}
{{- if not (contains "/" $prefix) }}
{{- $prefix = printf "%s/" $prefix }}
{{- else if not (regexMatch "[/-]$" $prefix) }}
{{- $prefix = printf "%s-" $prefix }}
{{- end -}}
# The right to patch nodes/status covers every Node's labels, annotations and
# addresses. This policy narrows it. It needs Kubernetes 1.30 or later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "k3snet.metadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: k3snet
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "k3snet.name" . }}"
  variables:
    - name: ours
      expression: >-
        ["k3snet.io/node", "k3snet.io/takeover", "k3snet.io/multicast"] +
        ["kube-subnet-manager", "backend-type", "backend-data", "backend-v6-data", "public-ip", "public-ipv6"]
        .map(name, {{ quote $prefix }} + name)
    # Each pair is compared both ways round, which also catches a removal.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  validations:
    {{- if not .Values.hostInstall }}
    - message: k3snet may change only the Node that it runs on
      reason: Forbidden
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
    {{- end }}
    - message: k3snet may change only its own annotations
      reason: Forbidden
      expression: >-
        variables.pairs.all(p, p[0].metadata.?annotations.orValue({}).all(key, key in variables.ours ||
        p[0].metadata.annotations[?key] == p[1].metadata.?annotations[?key]))
    - message: k3snet may not change a Node's labels, other metadata or spec
      reason: Forbidden
      expression: >-
        object.spec == oldObject.spec &&
        variables.pairs.all(p, p[0].metadata.all(key, key in ["annotations", "managedFields", "resourceVersion"] ||
        key in p[1].metadata && p[0].metadata[key] == p[1].metadata[key]))
    - message: of a Node's status, k3snet may change only the condition NetworkUnavailable
      reason: Forbidden
      expression: >-
        variables.pairs.all(p,
        p[0].status.all(key, key == "conditions" || key in p[1].status && p[0].status[key] == p[1].status[key]) &&
        p[0].status.?conditions.orValue([]).all(c, c.type == "NetworkUnavailable" || c in p[1].status.?conditions.orValue([])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "k3snet.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "k3snet.name" . }}
  validationActions: [Deny]
{{- end }}
