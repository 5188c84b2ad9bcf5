{{/* The daemon's --config file. */}}
{{- define "tierd.settings" -}}
{{- $v := .Values -}}
{{- $host := ternary (printf "[%s]" $v.listenHost) $v.listenHost (contains ":" $v.listenHost) -}}
{{- $own := dict "socket" "/run/tierd/tierd.sock" "http" (printf "%s:%d" $host (int $v.http.port)) -}}
{{- $_ := set $own "flush_timeout" (printf "%ds" (int $v.flushSeconds)) -}}
{{- $_ = set $own "ram" (dict "size" $v.ram.size) -}}
{{- $_ = set $own "index" (dict "max_blocks" (int64 $v.index.maxBlocks)) -}}
{{- if $v.grpc.enabled -}}
{{- $_ = set $own "grpc" (printf "%s:%d" $host (int $v.grpc.port)) -}}
{{- end -}}
{{- if $v.disk.enabled -}}
{{- $_ = set $own "disk" (dict "path" "/var/lib/tierd/blocks" "size" $v.disk.size) -}}
{{- end -}}
{{- if $v.shared.enabled -}}
{{- if eq (empty $v.shared.url) (empty $v.shared.existingClaim) -}}
{{- fail "shared.enabled needs either shared.existingClaim or shared.url" -}}
{{- end -}}
{{- $_ = set $own "shared" (dict "url" ($v.shared.url | default "file:///mnt/shared/tierd") "size" $v.shared.size) -}}
{{- end -}}
{{- if ne (empty $v.tenants) (empty $v.tokens.existingSecret) -}}
{{- fail "tenants and tokens.existingSecret go together: set both, or neither" -}}
{{- end -}}
{{- if $v.tenants -}}
{{- $tenants := dict -}}
{{- range $name, $quotas := $v.tenants -}}
{{- $tenant := dict "token_file" (printf "/etc/tierd-tokens/%s" $name) -}}
{{- with $quotas.ramQuota }}{{ $_ := set $tenant "ram_quota" . }}{{ end -}}
{{- with $quotas.diskQuota }}{{ $_ := set $tenant "disk_quota" . }}{{ end -}}
{{- $_ := set $tenants $name $tenant -}}
{{- end -}}
{{- $_ = set $own "tenants" $tenants -}}
{{- with $v.tokens.adminKey }}{{ $_ := set $own "admin_token_file" (printf "/etc/tierd-tokens/%s" .) }}{{ end -}}
{{- end -}}
{{- /* Limits, ports and mounts follow from these, so they may come only from their own values. */ -}}
{{- range $name := list "socket" "http" "grpc" "flush_timeout" "ram.size" "index.max_blocks" "disk.path" "disk.size" "shared.url" "shared.size" "tenants" "admin_token_file" -}}
{{- $section := get $v.settings (first (splitList "." $name)) -}}
{{- if or (hasKey $v.settings $name) (and (kindIs "map" $section) (hasKey $section (last (splitList "." $name)))) -}}
{{- fail (printf "settings.%s has a value of its own in this chart: see values.yaml" $name) -}}
{{- end -}}
{{- end -}}
{{- toYaml (mergeOverwrite (deepCopy $v.settings) $own) -}}
{{- end -}}
