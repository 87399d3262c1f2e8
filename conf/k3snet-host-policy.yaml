# In place of k3snet-host.yaml, for daemons that run with --network-policy.
# Generated from conf/chart by "make manifests".
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
  namespace: kube-system
---
apiVersion: v1
kind: Secret
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
  namespace: kube-system
  annotations:
    kubernetes.io/service-account.name: k3snet-host
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # These are for network policy alone.
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k3snet-host}
subjects:
  - {kind: ServiceAccount, name: k3snet-host, namespace: kube-system}
---
# Events about Nodes live in the namespace default.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: k3snet-host}
subjects:
  - {kind: ServiceAccount, name: k3snet-host, namespace: kube-system}
---
# The right to patch nodes/status covers every Node's labels, annotations and
# addresses. This policy narrows it. It needs Kubernetes 1.30 or later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:k3snet-host"
  variables:
    - name: ours
      expression: >-
        ["k3snet.io/node", "k3snet.io/takeover", "k3snet.io/multicast"] +
        ["kube-subnet-manager", "backend-type", "backend-data", "backend-v6-data", "public-ip", "public-ipv6"]
        .map(name, "flannel.alpha.coreos.com/" + name)
    # Each pair is compared both ways round, which also catches a removal.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  validations:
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
  name: k3snet-host
  labels:
    app.kubernetes.io/name: k3snet-host
spec:
  policyName: k3snet-host
  validationActions: [Deny]
