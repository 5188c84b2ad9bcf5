{{- define "tierd.name" -}}
{{- ternary .Release.Name (printf "%s-tierd" .Release.Name) (contains "tierd" .Release.Name) -}}
{{- end -}}

{{- define "tierd.selector" -}}
app.kubernetes.io/name: tierd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tierd.labels" -}}
{{ include "tierd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tierd.metadata" -}}
name: {{ include "tierd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tierd.labels" . | nindent 2 }}
{{- end -}}

{{- define "tierd.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "tierd.priorityClass" -}}
{{- .Values.priorityClass.existing | default (printf "%s.%s" (include "tierd.name" .) .Release.Namespace) -}}
{{- end -}}

{{/* A size, in bytes. */}}
{{- define "tierd.bytes" -}}
{{- $units := dict "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "M" 1000000 "G" 1000000000 "T" 1000000000000 -}}
{{- mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[MGT]i?" .)) | ceil | int64 -}}
{{- end -}}

{{/* Bytes, rounded up to a Kubernetes quantity. */}}
{{- define "tierd.quantity" -}}
{{- div (add . 1048575) 1048576 }}Mi
{{- end -}}

{{/* The 150Mi and the 400 are those of tierd/settings/memory.py. */}}
{{- define "tierd.memory" -}}
{{- $bytes := add (include "tierd.bytes" .Values.ram.size) (mul 150 1048576) (mul 400 .Values.index.maxBlocks) -}}
{{- $bytes = add $bytes (include "tierd.bytes" .Values.resources.extraMemory) -}}
{{- if .Values.gpu.enabled -}}
{{- $bytes = add $bytes (include "tierd.bytes" .Values.gpu.hostMemory) -}}
{{- end -}}
{{- include "tierd.quantity" $bytes -}}
{{- end -}}

{{/* The disk tier's volume: 10% over its size, for the file system's own use. */}}
{{- define "tierd.diskVolumeSize" -}}
{{- include "tierd.quantity" (div (mul (include "tierd.bytes" .Values.disk.size) 11) 10) -}}
{{- end -}}

{{/* The Secrets that the daemon mounts, each at /etc/tierd-NAME, as JSON. */}}
{{- define "tierd.secretVolumes" -}}
{{- $v := .Values -}}
{{- $all := dict "tokens" $v.tokens.existingSecret "shared-ca" (and $v.shared.enabled $v.shared.caSecret) -}}
{{- if $v.cluster.enabled -}}
{{- $_ := set $all "cluster" ($v.cluster.existingSecret | default (include "tierd.name" .)) -}}
{{- $_ = set $all "peer-tls" $v.cluster.tls.existingSecret -}}
{{- $_ = set $all "index-ca" $v.cluster.index.caSecret -}}
{{- end -}}
{{- range $name, $secret := $all }}{{ if not $secret }}{{ $_ := unset $all $name }}{{ end }}{{ end -}}
{{- toJson $all -}}
{{- end -}}

{{/* The disk tier's volumes, as JSON. */}}
{{- define "tierd.drives" -}}
{{- $disk := .Values.disk -}}
{{- $folders := $disk.hostPath -}}
{{- if and (rest $folders) (ne $disk.type "hostPath") -}}
{{- fail "several drives need disk.type=hostPath" -}}
{{- end -}}
{{- $drives := list -}}
{{- range $number, $folder := ternary $folders list $disk.enabled -}}
{{- $suffix := ternary "" (printf "-%d" $number) (eq $number 0) -}}
{{- $drives = append $drives (dict "name" (print "disk" $suffix) "mount" (print "/var/lib/tierd" $suffix) "host" $folder) -}}
{{- end -}}
{{- toJson $drives -}}
{{- end -}}

{{- define "tierd.folderMounts" -}}
- {name: socket, mountPath: /run/tierd}
{{- range include "tierd.drives" . | fromJsonArray }}
- {name: {{ .name }}, mountPath: {{ .mount }}}
{{- end }}
{{- if and .Values.shared.enabled .Values.shared.existingClaim }}
- {name: shared, mountPath: /mnt/shared}
{{- end }}
{{- end -}}
