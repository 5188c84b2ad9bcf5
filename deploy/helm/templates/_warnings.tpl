{{/* A line for each value that is allowed but probably a mistake. */}}
{{- define "tierd.warnings" -}}
{{- $v := .Values -}}
{{- $required := ($v.affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution -}}
{{- if not (or (omit $v.nodeSelector "kubernetes.io/os") $required) }}
WARNING: tierd runs on every Linux node whose taints it tolerates, also where no engine runs. Set nodeSelector or affinity.
{{- end }}
{{- if and $v.networkPolicy.enabled (not $v.networkPolicy.metricsFrom) }}
WARNING: the network policy locks Prometheus out{{ if $v.podMonitor.enabled }}, so every scrape of the PodMonitor fails{{ end }}. List it in networkPolicy.metricsFrom, as in --set-json 'networkPolicy.metricsFrom=[{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]'
{{- end }}
{{- if and $v.encryption.oldKeys (not $v.encryption.key) }}
WARNING: encryption.key is blank, so new blocks are stored in clear text. Those of encryption.oldKeys stay readable.
{{- end }}
{{- if and $v.grpc.tls.existingSecret (not $v.grpc.enabled) }}
WARNING: grpc.tls.existingSecret protects nothing without grpc.enabled. TLS between peers is cluster.tls.existingSecret.
{{- end }}
{{- if and $v.grpc.enabled (or $v.grpc.tls.existingSecret ($v.settings.tls).cert_file) $v.cluster.enabled (not $v.cluster.tls.existingSecret) }}
WARNING: gRPC has TLS, but blocks cross between peers in clear text. Set cluster.tls.existingSecret.
{{- end }}
{{- if lt (int64 (include "tierd.maxBlocks" .)) (int64 (include "tierd.fittingBlocks" .)) }}
WARNING: the index holds {{ include "tierd.maxBlocks" . }} blocks, but the tiers have room for {{ include "tierd.fittingBlocks" . }} of {{ $v.index.blockSize }}. Set index.maxBlocks="" to size it for them, or raise index.blockSize.
{{- end }}
{{- range $tier := ternary (list "ram" "disk") (list "ram") $v.disk.enabled }}
{{- $size := (get $v $tier).size }}
{{- $room := int64 (include "tierd.bytes" $size) }}
{{- $total := 0 }}
{{- range $name, $quotas := $v.tenants }}
{{- with get $quotas (print $tier "Quota") }}
{{- $bytes := int64 (include "tierd.bytes" .) }}
{{- if gt $bytes $room }}
WARNING: tenants.{{ $name }}.{{ $tier }}Quota is {{ . }}, but {{ $tier }}.size is only {{ $size }}. A quota is for each node.
{{- else }}{{ $total = add $total $bytes }}{{ end }}
{{- end }}
{{- end }}
{{- if gt (int64 $total) $room }}
WARNING: the tenants' {{ $tier }}Quota values add up to more than {{ $tier }}.size, {{ $size }}, so each is guaranteed less than its quota.
{{- end }}
{{- end }}
{{- end -}}
