{{/* The daemon's --config file. */}}
{{- define "tierd.settings" -}}
{{- $v := .Values -}}
{{- $host := ternary (printf "[%s]" $v.listenHost) $v.listenHost (contains ":" $v.listenHost) -}}
{{- $own := dict "socket" "/run/tierd/tierd.sock" "http" (printf "%s:%d" $host (int $v.http.port)) -}}
{{- $_ := set $own "flush_timeout" (printf "%ds" (int $v.flushSeconds)) -}}
{{- $_ = set $own "ram" (dict "size" $v.ram.size) -}}
{{- $_ = set $own "index" (dict "max_blocks" (int64 (include "tierd.maxBlocks" .))) -}}
{{- if $v.ram.path -}}
{{- if hasPrefix (print $v.socket.hostPath "/") (print $v.ram.path "/ram/") -}}
{{- fail "ram.path is inside socket.hostPath, which engines mount: choose a folder that they cannot see" -}}
{{- end -}}
{{- $_ = set $own.ram "path" "/mnt/tierd-ram/ram" -}}
{{- else if $v.ram.hugePages -}}
{{- fail "ram.hugePages needs ram.path, a folder on the node's hugetlbfs" -}}
{{- end -}}
{{- if $v.grpc.enabled -}}
{{- $_ = set $own "grpc" (printf "%s:%d" $host (int $v.grpc.port)) -}}
{{- if $v.grpc.tls.existingSecret -}}
{{- $_ = set $own "tls" (dict "cert_file" "/etc/tierd-grpc-tls/tls.crt" "key_file" "/etc/tierd-grpc-tls/tls.key") -}}
{{- if $v.grpc.tls.clientCaSecret -}}
{{- $_ = set $own.tls "client_ca_file" (print "/etc/tierd-grpc-client-ca/" $v.grpc.tls.clientCaKey) -}}
{{- end -}}
{{- else if $v.grpc.tls.clientCaSecret -}}
{{- fail "grpc.tls.clientCaSecret needs grpc.tls.existingSecret: TLS would stay off" -}}
{{- end -}}
{{- end -}}
{{- with $v.encryption -}}
{{- if ne (empty .existingSecret) (empty (or .key .oldKeys)) -}}
{{- fail "encryption.existingSecret and encryption.key go together: name a Secret, and the key in it that encrypts" -}}
{{- end -}}
{{- if and .refuseClearText (not .key) -}}
{{- fail "encryption.refuseClearText needs encryption.key, or the daemon would refuse all that it writes" -}}
{{- end -}}
{{- if .existingSecret -}}
{{- $_ = set $own "encryption" (dict "refuse_clear_text" (ternary "on" "off" .refuseClearText)) -}}
{{- with .key }}{{ $_ := set $own.encryption "key_file" (print "/etc/tierd-encryption/" .) }}{{ end -}}
{{- $paths := list -}}
{{- range without .oldKeys .key }}{{ $paths = append $paths (print "/etc/tierd-encryption/" .) }}{{ end -}}
{{- with $paths }}{{ $_ := set $own.encryption "old_key_files" . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- if $v.disk.enabled -}}
{{- $paths := list -}}
{{- range include "tierd.drives" . | fromJsonArray }}{{ $paths = append $paths (print .mount "/blocks") }}{{ end -}}
{{- $_ = set $own "disk" (dict "path" $paths "size" $v.disk.size) -}}
{{- end -}}
{{- if $v.shared.enabled -}}
{{- if ne 1 (len (compact (list $v.shared.existingClaim $v.shared.url $v.shared.urlSecret))) -}}
{{- fail "shared.enabled needs either shared.existingClaim, shared.url or shared.urlSecret" -}}
{{- end -}}
{{- if regexMatch "^[^/]*//[^/]*:[^/]*@" $v.shared.url -}}
{{- fail "shared.url holds a password, which would land in a ConfigMap: use shared.urlSecret" -}}
{{- end -}}
{{- $_ = set $own "shared" (dict "size" $v.shared.size) -}}
{{- if not $v.shared.urlSecret -}}
{{- $_ = set $own.shared "url" ($v.shared.url | default "file:///mnt/shared/tierd") -}}
{{- end -}}
{{- end -}}
{{- if $v.cluster.enabled -}}
{{- if or (eq (int $v.cluster.port) (int $v.http.port)) (and $v.grpc.enabled (eq (int $v.cluster.port) (int $v.grpc.port))) -}}
{{- fail "cluster.port must differ from http.port and grpc.port" -}}
{{- end -}}
{{- if and $v.cluster.index.caSecret (not $v.cluster.index.urlSecret) -}}
{{- fail "cluster.index.caSecret needs cluster.index.urlSecret: the bundled index has no TLS" -}}
{{- end -}}
{{- $_ = set $own "cluster" (dict "listen" (printf "%s:%d" $host (int $v.cluster.port)) "secret_file" "/etc/tierd-cluster/secret") -}}
{{- if $v.cluster.tls.existingSecret -}}
{{- $_ = set $own.cluster "tls_cert_file" "/etc/tierd-peer-tls/tls.crt" -}}
{{- $_ = set $own.cluster "tls_key_file" "/etc/tierd-peer-tls/tls.key" -}}
{{- with $v.cluster.tls.caKey }}{{ $_ := set $own.cluster "tls_ca_file" (printf "/etc/tierd-peer-tls/%s" .) }}{{ end -}}
{{- end -}}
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
{{- $taken := list "socket" "http" "grpc" "flush_timeout" "ram.size" "ram.path" "index.max_blocks" "disk.path" "disk.size" "shared.url" "shared.size" "tenants" "admin_token_file" "cluster.node" "cluster.index" "cluster.listen" "cluster.advertise" "cluster.secret_file" "cluster.tls_cert_file" "cluster.tls_key_file" "cluster.tls_ca_file" -}}
{{- /* Without the chart's Secrets, `settings` may name files from a volume of the user's own. */ -}}
{{- if $own.tls }}{{ $taken = concat $taken (list "tls.cert_file" "tls.key_file") }}{{ end -}}
{{- if ($own.tls).client_ca_file }}{{ $taken = append $taken "tls.client_ca_file" }}{{ end -}}
{{- if $own.encryption }}{{ $taken = concat $taken (list "encryption.key_file" "encryption.old_key_files" "encryption.refuse_clear_text") }}{{ end -}}
{{- range $name := $taken -}}
{{- $section := get $v.settings (first (splitList "." $name)) -}}
{{- if or (hasKey $v.settings $name) (and (kindIs "map" $section) (hasKey $section (last (splitList "." $name)))) -}}
{{- fail (printf "settings.%s has a value of its own in this chart: see values.yaml" $name) -}}
{{- end -}}
{{- end -}}
{{- toYaml (mergeOverwrite (deepCopy $v.settings) $own) -}}
{{- end -}}

{{/*
A hash of the settings that need a restart. A running daemon reads the others from the ConfigMap, so
they stay out of the pod's template. The list is LIVE of tierd/settings/schema.py.
*/}}
{{- define "tierd.restartChecksum" -}}
{{- $live := list "flush_timeout" "log_level" "tenants" "admin_token_file" "ram.pin_percent" "ram.hold" "disk.timeout" "disk.write_budget" "disk.when_behind" "shared.lookup_timeout" "shared.timeout" "cluster.lookup_timeout" "cluster.timeout" -}}
{{- /* The daemon takes `ram: {hold: 1s}` and `ram.hold: 1s` alike, in either case. */ -}}
{{- $flat := dict -}}
{{- range $name, $value := include "tierd.settings" . | fromYaml -}}
{{- if and (kindIs "map" $value) (not (has $name $live)) -}}
{{- range $field, $inner := $value }}{{ $_ := set $flat (lower (print $name "." $field)) $inner }}{{ end -}}
{{- else -}}
{{- $_ := set $flat (lower $name) $value -}}
{{- end -}}
{{- end -}}
{{- range $live }}{{ $_ := unset $flat . }}{{ end -}}
{{- toJson $flat | sha256sum -}}
{{- end -}}
