{{- if not .Values.hostInstall }}
{{- $config := .Values.config }}
{{- $binDir := dig "cni" "binDir" "/opt/cni/bin" $config }}
{{- $confDir := dig "cni" "confDir" "/etc/cni/net.d" $config }}
{{- $keyDir := dig "wireguard" "keyFile" "/var/lib/k3snet/wireguard.key" $config | dir }}
{{- $subnetDir := dig "subnetFile" "" $config | default "/run/flannel/subnet.env" | dir }}
{{- $dirs := dict "cni-conf" $confDir "cni-state" "/var/lib/cni" "run" "/run/k3snet" "flannel" "/run/flannel" }}
{{- range $name, $dir := dict "state" $keyDir "subnet" $subnetDir }}
{{- if not (has $dir (values $dirs)) }}{{ $_ := set $dirs $name $dir }}{{ end }}
{{- end }}
{{- $k3sConfDir := "/var/lib/rancher/k3s/agent/etc/cni/net.d" }}
{{- $k3s := and .Values.k3sDataDir (ne $confDir $k3sConfDir) }}
{{- $tun := and (eq (dig "backend" "" $config) "wireguard") .Values.wireguard.userspaceFallback }}
{{- $fastPath := dig "fastPath" false $config }}
{{- $port := dig "health" "port" 9477 $config | int }}
{{- $bind := dig "health" "bind" (list "127.0.0.1") $config }}
{{- if and $port (not (or (has "127.0.0.1" $bind) (has "0.0.0.0" $bind))) }}
{{- fail "config.health.bind must hold 127.0.0.1 or 0.0.0.0: the kubelet probes the daemon there" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "k3snet.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: k3snet
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: k3snet
      annotations:
        # The daemon reads its file once, so a change has to restart it.
        k3snet.io/config-checksum: {{ print (include "k3snet.config" .) .Values.conflist | sha256sum | trunc 16 | quote }}
        kubectl.kubernetes.io/default-container: k3snet
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: k3snet
      priorityClassName: {{ quote .Values.priorityClassName }}
      terminationGracePeriodSeconds: 10
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
        # Where SELinux enforces, no other type may write the host paths.
        seLinuxOptions: {type: spc_t}
      initContainers:
        - name: install
          {{- include "k3snet.image" . | nindent 10 }}
          args:
            - install
            {{- include "k3snet.args" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # DAC_OVERRIDE: the CNI directory often belongs to another user.
              add: [DAC_OVERRIDE{{ if .Values.loadModules }}, SYS_MODULE{{ end }}]
          volumeMounts:
            - {name: config, mountPath: /etc/k3snet, readOnly: true}
            - {name: cni-bin, mountPath: {{ quote $binDir }}}
      containers:
        - name: k3snet
          {{- include "k3snet.image" . | nindent 10 }}
          args:
            {{- include "k3snet.args" . | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW{{ if .Values.dacOverride }}, DAC_OVERRIDE{{ end }}{{ if $fastPath }}, BPF, PERFMON{{ end }}]
          {{- if $port }}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/k3snet, readOnly: true}
            - {name: cni-bin, mountPath: {{ quote $binDir }}, readOnly: true}
            {{- range $name, $dir := $dirs }}
            - {name: {{ $name }}, mountPath: {{ quote $dir }}}
            {{- end }}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if $k3s }}
            - {name: k3s-conf, mountPath: {{ $k3sConfDir }}, readOnly: true}
            {{- end }}
            {{- if $tun }}
            - {name: tun, mountPath: /dev/net/tun}
            - {name: wireguard-sockets, mountPath: /var/run/wireguard}
            {{- end }}
            {{- if .Values.wireguard.pskSecret }}
            - {name: psk, mountPath: /etc/k3snet-wireguard, readOnly: true}
            {{- end }}
            {{- if (.Values.bgp).passwordSecret }}
            - {name: bgp, mountPath: /etc/k3snet-bgp, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: k3snet}
        - name: cni-bin
          hostPath: {path: {{ quote $binDir }}, type: DirectoryOrCreate}
        {{- range $name, $dir := $dirs }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}
        {{- end }}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- if $k3s }}
        - name: k3s-conf
          hostPath: {path: {{ print .Values.k3sDataDir "/agent/etc/cni/net.d" | clean | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $tun }}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
        - name: wireguard-sockets
          emptyDir: {medium: Memory}
        {{- end }}
        {{- with (.Values.bgp).passwordSecret }}
        - name: bgp
          secret: {secretName: {{ quote . }}, defaultMode: 0400}
        {{- end }}
        {{- with .Values.wireguard.pskSecret }}
        - name: psk
          secret: {secretName: {{ quote . }}, defaultMode: 0400}
        {{- end }}
{{- end }}
