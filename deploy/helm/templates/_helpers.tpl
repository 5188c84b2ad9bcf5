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

{{/*
The Secrets that the daemon mounts, each at /etc/tierd-NAME, as JSON. Each is a whole folder, since
the kubelet never updates a subPath.
*/}}
{{- define "tierd.secretVolumes" -}}
{{- $v := .Values -}}
{{- $all := dict "tokens" $v.tokens.existingSecret "shared-ca" (and $v.shared.enabled $v.shared.caSecret) -}}
{{- $_ := set $all "encryption" $v.encryption.existingSecret -}}
{{- if $v.grpc.enabled -}}
{{- $_ := set $all "grpc-tls" $v.grpc.tls.existingSecret -}}
{{- $_ = set $all "grpc-client-ca" $v.grpc.tls.clientCaSecret -}}
{{- end -}}
{{- if $v.cluster.enabled -}}
{{- $_ := set $all "cluster" ($v.cluster.existingSecret | default (include "tierd.name" .)) -}}
{{- $_ = set $all "peer-tls" $v.cluster.tls.existingSecret -}}
{{- $_ = set $all "index-ca" $v.cluster.index.caSecret -}}
{{- end -}}
{{- range $name, $secret := $all }}{{ if not $secret }}{{ $_ := unset $all $name }}{{ end }}{{ end -}}
{{- toJson $all -}}
{{- end -}}

{{/* Takes the chart's own security context and the user's, whose fields win. Returns JSON. */}}
{{- define "tierd.securityContext" -}}
{{- $context := index . 0 -}}
{{- range $field, $value := index . 1 -}}
{{- if has $field (list "runAsUser" "runAsGroup") -}}
{{- fail (printf "set %s at the top of the values, not in a security context: the folders' owner follows from it" $field) -}}
{{- end -}}
{{- if eq $field "capabilities" }}{{ $value = merge (deepCopy $value) ($context.capabilities | default dict) }}{{ end -}}
{{- $_ := set $context $field $value -}}
{{- end -}}
{{- /* Kubernetes refuses a privileged container that forbids escalation. */ -}}
{{- if $context.privileged }}{{ $_ := unset $context "allowPrivilegeEscalation" }}{{ end -}}
{{- toJson $context -}}
{{- end -}}
