# k3snet, for kubectl apply. "helm install --take-ownership --server-side=false" adopts it. See docs/install.md.
# Generated from conf/chart by "make manifests".
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
  namespace: kube-system
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
  namespace: kube-system
data:
  config.yaml: |
    apiVersion: k3snet.io/v1alpha1
    kind: DaemonConfiguration
    backend: vxlan
    hostPortAddresses:
    - all
    mode: k3snet
    networkPolicy: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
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
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k3snet}
subjects:
  - {kind: ServiceAccount, name: k3snet, namespace: kube-system}
---
# Events about Nodes live in the namespace default.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: k3snet}
subjects:
  - {kind: ServiceAccount, name: k3snet, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: k3snet
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: k3snet
      annotations:
        # The daemon reads its file once, so a change has to restart it.
        k3snet.io/config-checksum: "d8aa4d0c4b8895d2"
        kubectl.kubernetes.io/default-container: k3snet
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: k3snet
      priorityClassName: "system-node-critical"
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile: {type: RuntimeDefault}
        # Where SELinux enforces, no other type may write the host paths.
        seLinuxOptions: {type: spc_t}
      initContainers:
        - name: install
          image: "localhost/k3snet:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - install
            - --config=/etc/k3snet/config.yaml
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 50Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # DAC_OVERRIDE: the CNI directory often belongs to another user.
              add: [DAC_OVERRIDE, SYS_MODULE]
          volumeMounts:
            - {name: config, mountPath: /etc/k3snet, readOnly: true}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
      containers:
        - name: k3snet
          image: "localhost/k3snet:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/k3snet/config.yaml
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 50Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9477, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9477, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          volumeMounts:
            - {name: config, mountPath: /etc/k3snet, readOnly: true}
            - {name: cni-bin, mountPath: "/opt/cni/bin", readOnly: true}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-state, mountPath: "/var/lib/cni"}
            - {name: flannel, mountPath: "/run/flannel"}
            - {name: run, mountPath: "/run/k3snet"}
            - {name: state, mountPath: "/var/lib/k3snet"}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: config
          configMap: {name: k3snet}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-state
          hostPath: {path: "/var/lib/cni", type: DirectoryOrCreate}
        - name: flannel
          hostPath: {path: "/run/flannel", type: DirectoryOrCreate}
        - name: run
          hostPath: {path: "/run/k3snet", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/k3snet", type: DirectoryOrCreate}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
---
# The right to patch nodes/status covers every Node's labels, annotations and
# addresses. This policy narrows it. It needs Kubernetes 1.30 or later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:k3snet"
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
    - message: k3snet may change only the Node that it runs on
      reason: Forbidden
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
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
  name: k3snet
  labels:
    app.kubernetes.io/name: k3snet
spec:
  policyName: k3snet
  validationActions: [Deny]
