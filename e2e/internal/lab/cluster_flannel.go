package lab

import (
	"fmt"

	"k3snet.io/k3snet/tools/image/oci"
)

// flannelManifest has the shape of flannel's own where a migration can tell:
// its arguments, rights, files and the order in which they appear.
const flannelManifest = `---
{apiVersion: v1, kind: Namespace, metadata: {name: kube-flannel}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: flannel, namespace: kube-flannel}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flannel}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flannel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flannel}
subjects: [{kind: ServiceAccount, name: flannel, namespace: kube-flannel}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kube-flannel-cfg, namespace: kube-flannel}
data: {net-conf.json: %q, cni-conf.json: %q}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-flannel-ds, namespace: kube-flannel}
spec:
  selector: {matchLabels: {app: flannel}}
  template:
    metadata: {labels: {app: flannel}}
    spec:
      hostNetwork: true
      serviceAccountName: flannel
      tolerations: [{operator: Exists, effect: NoSchedule}]
      initContainers:
        - name: install-cni
          image: localhost/flannel:lab
          command: [sh, -c, "cp /etc/kube-flannel/cni-conf.json /etc/cni/net.d/new && busybox mv /etc/cni/net.d/new %s"]
          volumeMounts:
            - {name: conf, mountPath: /etc/kube-flannel/}
            - {name: cni, mountPath: /etc/cni/net.d}
      containers:
        - name: kube-flannel
          image: localhost/flannel:lab
          command: [/opt/bin/flanneld]
          args: [--ip-masq, --kube-subnet-mgr, --healthz-port=8081]
          env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          readinessProbe: {httpGet: {path: /readyz, port: 8081}, periodSeconds: 1}
          securityContext: {capabilities: {add: [NET_ADMIN, NET_RAW]}}
          volumeMounts:
            - {name: conf, mountPath: /etc/kube-flannel/}
            - {name: run, mountPath: /run/flannel}
            - {name: lock, mountPath: /run/xtables.lock}
      volumes:
        - {name: conf, configMap: {name: kube-flannel-cfg}}
        - {name: cni, hostPath: {path: /etc/cni/net.d}}
        - {name: run, hostPath: {path: /run/flannel}}
        - {name: lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
`

// InstallFlannel runs flannel as the DaemonSet kube-flannel/kube-flannel-ds, and
// waits for the rollout. It takes f's Backend, CNIVersion and StandIn.
func (c *Cluster) InstallFlannel(f Flannel) {
	c.T.Helper()
	files := oci.Files{"/opt/bin/flanneld": Executable(c.T, f.Binary(c.T, "flanneld"))}
	for _, name := range []string{"iptables", "iptables-restore", "ip6tables", "ip6tables-restore"} {
		files["/usr/sbin/"+name] = oci.File{Link: "xtables-nft-multi"}
	}
	c.Import("localhost/flannel:lab", []string{"/opt/bin/flanneld"}, IPTablesLayer(c.T), BusyboxLayer(c.T), files)
	for _, n := range c.Nodes {
		n.PrepareForFlannel(f)
		n.InstallPlugin(ReferencePlugin(c.T, "loopback"))
	}
	c.Apply(fmt.Sprintf(flannelManifest, f.NetConf(c.Options.Stack), f.cniConf(), FlannelConflist))
	c.WaitRollout("kube-flannel", "kube-flannel-ds")
}
