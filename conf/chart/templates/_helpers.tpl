{{/* A cluster has one pod network, so names do not depend on the release. */}}
{{- define "k3snet.name" -}}
{{ ternary "k3snet-host" "k3snet" .Values.hostInstall }}
{{- end }}

{{- define "k3snet.metadata" -}}
name: {{ include "k3snet.name" . }}
labels:
  app.kubernetes.io/name: {{ include "k3snet.name" . }}
{{- end }}

{{/*
"true" if network policy is on, and else empty. Unless the values say, it stays
as it is in the cluster, and is on in a new one that is not taken over from k3s.
*/}}
{{- define "k3snet.networkPolicy" -}}
{{- $on := dig "networkPolicy" nil .Values.config -}}
{{- if kindIs "invalid" $on -}}
{{- $name := include "k3snet.name" . -}}
{{- $file := lookup "v1" "ConfigMap" .Release.Namespace $name | dig "data" "config.yaml" "" | fromYaml -}}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" $name -}}
{{- if $file -}}
{{- $on = has (toString $file.networkPolicy | lower) (list "true" "t" "1" "yes" "on") -}}
{{- else if $role -}}
{{- $on = contains "networkpolicies" (toJson $role.rules) -}}
{{- else -}}
{{- $on = and .Release.IsInstall (not .Values.hostInstall) (not .Values.k3sDataDir) -}}
{{- end -}}
{{- end -}}
{{- if $on -}}
true
{{- else if or .Values.config.networkPolicyAudit .Values.config.networkPolicyRouters -}}
{{- fail "config.networkPolicyAudit and config.networkPolicyRouters need config.networkPolicy=true" -}}
{{- end -}}
{{- end }}

{{/* "true" if Helm talks to a cluster, which `helm template` does not. */}}
{{- define "k3snet.online" -}}
{{- if lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "cluster-admin" }}true{{ end -}}
{{- end }}

{{/* "true" if metrics are to be reached from other hosts. */}}
{{- define "k3snet.metrics" -}}
{{- if or (.Values.metrics).enabled ((.Values.metrics).podMonitor).enabled }}true{{ end -}}
{{- end }}

{{/* The settings in the cluster that `migrate` made, and that the values do not name. */}}
{{- define "k3snet.migrated" -}}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace "k3snet" -}}
{{- $file := dig "data" "config.yaml" "" $live | fromYaml -}}
{{- $keys := dig "metadata" "annotations" "k3snet.io/migrated" "" $live | splitList "," | compact -}}
{{- /* Values from before the move, or from an older chart, name vxlan. migrate leaves the file unclaimed until it is next applied. */ -}}
{{- $justMoved := and $keys (not (dig "metadata" "managedFields" list $live | toJson | contains "f:config.yaml")) -}}
{{- if and $justMoved (ne (.Values.config.backend | default $file.backend) $file.backend) -}}
{{- fail (printf "migrate has just set the backend to %s, but config.backend is %s. Set config.backend=%[1]s; a later upgrade may change it" $file.backend .Values.config.backend) -}}
{{- end -}}
{{- $kept := dict -}}
{{- range $keys -}}
{{- $path := splitList "." . -}}
{{- $key := last $path -}}
{{- $from := $file -}}
{{- $given := $.Values.config -}}
{{- if gt (len $path) 1 -}}
{{- $from = get $file (first $path) | default dict -}}
{{- $given = get $given (first $path) | default dict -}}
{{- end -}}
{{- $named := ternary (not (empty $given.backend)) (hasKey $given $key) (eq . "backend") -}}
{{- if and (hasKey $from $key) (not $named) -}}
{{- $setting := pick $from $key -}}
{{- $_ := mergeOverwrite $kept (ternary (dict (first $path) $setting) $setting (gt (len $path) 1)) -}}
{{- end -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end }}

{{/* The versioned file. */}}
{{- define "k3snet.config" -}}
{{- $config := mergeOverwrite (deepCopy .Values.config) (include "k3snet.migrated" . | fromYaml) -}}
{{- $_ := set $config "backend" ($config.backend | default "vxlan") -}}
{{- if and (include "k3snet.metrics" .) (not (hasKey ($config.metrics | default dict) "bind")) -}}
{{- $_ := set $config "metrics" (set ($config.metrics | default dict) "bind" (list "all")) -}}
{{- end -}}
{{- if include "k3snet.networkPolicy" . -}}
{{- $_ := set $config "networkPolicy" true -}}
{{- end -}}
{{- if .Values.conflist -}}
{{- $_ := mergeOverwrite $config (dict "cni" (dict "confFile" "/etc/k3snet/conflist")) -}}
{{- end -}}
{{- if .Values.wireguard.pskSecret -}}
{{- $_ := mergeOverwrite $config (dict "wireguard" (dict "pskFile" "/etc/k3snet-wireguard/psk")) -}}
{{- end -}}
{{- if (.Values.bgp).passwordSecret -}}
{{- $_ := mergeOverwrite $config (dict "bgp" (dict "passwordFile" "/etc/k3snet-bgp/password")) -}}
{{- end -}}
apiVersion: k3snet.io/v1alpha1
kind: DaemonConfiguration
{{- with omit $config "apiVersion" "kind" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "k3snet.args" -}}
- --config=/etc/k3snet/config.yaml
{{- with .Values.kubeAPIURL }}
- {{ printf "--kube-api-url=%s" . | quote }}
{{- end }}
{{- range .Values.args }}
{{- if regexMatch "^--?(cni-bin-dir|cni-conf-dir|healthz-ip|healthz-port|subnet-file|wireguard-key-file)(=|$)" . }}
{{- fail (printf "args: %s belongs under config, so that the pod's mounts and probes follow it" .) }}
{{- end }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "k3snet.image" -}}
{{- $version := print ":" (.Values.image.tag | default .Chart.AppVersion) -}}
{{- with .Values.image.digest }}{{ $version = print "@" . }}{{ end -}}
image: {{ print .Values.image.repository $version | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}
