{{/*
Refuses settings that contradict each other, as the daemon would.
values.schema.json has already judged each one alone.
*/}}
{{- define "k3snet.check" -}}
{{- /* $c holds each setting under its dotted key, as words in lower case. */ -}}
{{- $c := dict "vxlan.port" "8472" "wireguard.port" "51820" "wireguard.portV6" "51821" "wireguard.mode" "separate" -}}
{{- $_ := merge $c (dict "health.port" "9477" "health.bind" "localhost" "metrics.port" "9477" "metrics.bind" "localhost") -}}
{{- $_ := set $c "hostPortAddresses" "primary" -}}
{{- range $name, $value := .config -}}
{{- range $leaf, $v := ternary $value (dict "" $value) (kindIs "map" $value) -}}
{{- $words := regexReplaceAll `[\s,]+` (join " " $v | lower) " " | trim -}}
{{- $_ := set $c (list (trim $name) (trim $leaf) | compact | join ".") $words -}}
{{- end -}}
{{- end -}}

{{- $off := list "false" "f" "0" "no" "off" -}}
{{- $ranges := get $c "clusterCIDRs" -}}
{{- $ipv4 := not (has (get $c "families.ipv4" | default (or (not $ranges) (regexMatch `(^| )[\d.]+/` $ranges) | toString)) $off) -}}
{{- $ipv6 := not (has (get $c "families.ipv6" | default (or (not $ranges) (contains ":" $ranges) | toString)) $off) -}}
{{- if not (or $ipv4 $ipv6) -}}
{{- fail "config.families.ipv4 and config.families.ipv6 are both false, as given or for lack of a range in config.clusterCIDRs; pods need one" -}}
{{- end -}}

{{- if and (eq $c.backend "wireguard") (ne (get $c "mode") "disabled") -}}
{{- $ports := list (get $c "wireguard.port" | int) (get $c "wireguard.portV6" | int) -}}
{{- if not $ranges -}}
{{- fail "config.backend is wireguard, which needs config.clusterCIDRs, such as {10.42.0.0/16}, to know what must never leave in clear" -}}
{{- else if and (eq (get $c "wireguard.mode") "separate") (eq (first $ports) (last $ports)) -}}
{{- fail "config.wireguard.port and config.wireguard.portV6 must differ in mode separate" -}}
{{- else if and (eq (get $c "wireguard.encryption") "preferred") (has (get $c "vxlan.port" | int) $ports) -}}
{{- fail "config.vxlan.port is also a port of WireGuard, and encryption preferred uses both" -}}
{{- end -}}
{{- end -}}
{{- if and .config.multicast (not (has $c.backend (list "vxlan" "auto"))) -}}
{{- fail (printf "config.multicast needs VXLAN, but config.backend is %s; use vxlan or auto" $c.backend) -}}
{{- end -}}

{{- $mtu := int $c.mtu -}}
{{- if and (int $c.underlayMTU) (gt $mtu (int $c.underlayMTU)) -}}
{{- fail "config.mtu is larger than config.underlayMTU" -}}
{{- else if and $mtu (lt $mtu 1280) $ipv6 (contains ":" $ranges) -}}
{{- fail (printf "config.mtu is %d, and IPv6 needs at least 1280" $mtu) -}}
{{- end -}}
{{- if not $c.hostPortAddresses -}}
{{- fail "config.hostPortAddresses is empty; give primary, all or CIDRs" -}}
{{- end -}}

{{- range $key, $words := $c -}}
{{- if regexMatch `CIDRs$|^hostPortAddresses$|\.bind$|^bgp\.peers$` $key -}}
{{- range regexFindAll `\d+(\.\d+){3}/(3[0-2]|[12]?\d)\b` (regexReplaceAll `\S*:\S*` $words "") -1 -}}
{{- $address := 0 -}}
{{- range dir . | splitList "." }}{{ $address = add (mul $address 256) (atoi .) }}{{ end -}}
{{- $size := 1 -}}
{{- range until (sub 32 (base . | atoi) | int) }}{{ $size = mul $size 2 }}{{ end -}}
{{- if mod $address $size }}{{ fail (printf "config.%s: %s has host bits set" $key .) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- if and (get $c "health.port" | int) (not (regexMatch `(^| )(127\.0\.0\.1|0\.0\.0\.0|localhost|all)( |$)` (get $c "health.bind"))) -}}
{{- fail "config.health.bind must hold 127.0.0.1 or 0.0.0.0: the kubelet probes the daemon there" -}}
{{- end -}}
{{- if and .metrics (or (not (get $c "metrics.port" | int)) (regexMatch `^((localhost|127\.0\.0\.1|::1) ?)*$` (get $c "metrics.bind"))) -}}
{{- fail "metrics are enabled, but config.metrics.port is 0 or config.metrics.bind holds only loopback" -}}
{{- end -}}

{{- /* A flag or a variable may supply or replace these settings. */ -}}
{{- if not (or .Values.args .Values.extraEnv) -}}
{{- $bgp := regexMatch "[1-9]" (get $c "bgp.asn") -}}
{{- if and $bgp (not (get $c "bgp.peers")) -}}
{{- fail "config.bgp.asn needs config.bgp.peers" -}}
{{- end -}}
{{- range list "bgp.peers" "bgp.passwordFile" "bgp.communities" "bgp.serviceCIDRs" -}}
{{- if and (get $c .) (not $bgp) }}{{ fail (printf "config.%s needs config.bgp.asn" .) }}{{ end -}}
{{- end -}}
{{- if and (eq (get $c "mode") "custom") (get $c "cni.confFile") -}}
{{- fail "config.mode is custom, which installs no conflist, but conflist or config.cni.confFile gives one" -}}
{{- end -}}
{{- if and (get $c "metrics.port" | int) (not (get $c "metrics.bind")) -}}
{{- fail "config.metrics.bind is empty; to listen nowhere, set config.metrics.port to 0" -}}
{{- end -}}
{{- end -}}
{{- end }}
