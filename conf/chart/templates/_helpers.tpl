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

{{/* The versioned file. */}}
{{- define "k3snet.config" -}}
{{- $config := deepCopy .Values.config -}}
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
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}
