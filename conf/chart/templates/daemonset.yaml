{{- if not .Values.hostInstall }}
{{- $file := include "k3snet.config" . }}
{{- $config := fromYaml $file }}
{{- include "k3snet.check" (dict "config" $config "Values" .Values "metrics" (include "k3snet.metrics" .)) }}
{{- $binDir := ($config.cni).binDir | default "/opt/cni/bin" }}
{{- $confDir := ($config.cni).confDir | default "/etc/cni/net.d" }}
{{- $keyDir := ($config.wireguard).keyFile | default "/var/lib/k3snet/wireguard.key" | dir }}
{{- $subnetDir := $config.subnetFile | default "/run/flannel/subnet.env" | dir }}
{{- $dirs := dict "cni-conf" $confDir "cni-state" "/var/lib/cni" "run" "/run/k3snet" "flannel" "/run/flannel" }}
{{- range $name, $dir := dict "state" "/var/lib/k3snet" "wireguard" $keyDir "subnet" $subnetDir }}
{{- if not (has $dir (values $dirs)) }}{{ $_ := set $dirs $name $dir }}{{ end }}
{{- end }}
{{- $k3sConfDir := "/var/lib/rancher/k3s/agent/etc/cni/net.d" }}
{{- $k3s := and .Values.k3sDataDir (ne $confDir $k3sConfDir) }}
{{- $tun := and (eq $config.backend "wireguard") .Values.wireguard.userspaceFallback }}
{{- $fastPath := dig "fastPath" false $config }}
{{- $port := dig "port" 9477 ($config.health | default dict) | toString | trim | int }}
{{- if hasKey (.Values.podLabels | default dict) "app.kubernetes.io/name" }}
{{- fail "podLabels: app.kubernetes.io/name selects the pods, and cannot be changed" }}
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
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # The daemon reads its file once, so a change has to restart it.
        k3snet.io/config-checksum: {{ print $file .Values.conflist | sha256sum | trunc 16 | quote }}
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
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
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
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- if include "k3snet.metrics" . }}
          ports:
            - {name: metrics, containerPort: {{ dig "port" 9477 $config.metrics | toString | trim | int }}}
          {{- end }}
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
