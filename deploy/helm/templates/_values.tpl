{{/*
Brings .Values to their clean form, in place. Every template that reads them calls this first, since
Helm promises no order. A second call changes nothing.
*/}}
{{- define "tierd.cleanValues" -}}
{{- $v := .Values -}}
{{- /* YAML has already turned 1.10 into 1.1, and the commit 0123456 into 42798. */ -}}
{{- with $v.image }}{{ if kindIs "float64" .tag -}}
{{- fail "image.tag is a number, which YAML may have changed: put it in quotes" -}}
{{- end }}{{ end -}}
{{- /* YAML reads 0750 as 488, and 750 is meant as the same. */ -}}
{{- with $v.socket }}{{ if and .mode (not (kindIs "string" .mode)) (lt (int .mode) 512) -}}
{{- $_ := set . "mode" (printf "%o" (int .mode)) -}}
{{- end }}{{ end -}}
{{- include "tierd.fill" (list $v (.Files.Get "files/defaults.yaml" | fromYaml)) -}}
{{- $_ := set $v.socket "mode" (printf "%04s" $v.socket.mode) -}}
{{- $_ = set $v.image "repository" (regexReplaceAll "/+$" $v.image.repository "") -}}
{{- $_ = set $v.socket "hostPath" (include "tierd.folder" $v.socket.hostPath) -}}
{{- $_ = set $v.ram "path" (include "tierd.folder" $v.ram.path) -}}
{{- $folders := list -}}
{{- range ternary $v.disk.hostPath (list $v.disk.hostPath) (kindIs "slice" $v.disk.hostPath) -}}
{{- if . }}{{ $folders = append $folders (include "tierd.folder" .) }}{{ end -}}
{{- end -}}
{{- if or (not $folders) (ne (len $folders) (len (uniq $folders))) -}}
{{- fail "disk.hostPath must list a folder for each drive, and none twice" -}}
{{- end -}}
{{- $_ = set $v.disk "hostPath" $folders -}}
{{- $oldKeys := list -}}
{{- range $v.encryption.oldKeys }}{{ $oldKeys = append $oldKeys (include "tierd.text" .) }}{{ end -}}
{{- $_ = set $v.encryption "oldKeys" (uniq $oldKeys) -}}
{{- range $name, $quotas := $v.tenants }}{{ $_ := set $v.tenants $name ($quotas | default dict) }}{{ end -}}
{{- range list $v.settings $v.securityContext $v.podSecurityContext }}{{ include "tierd.dropBlanks" . }}{{ end -}}
{{- /* Kubernetes takes only strings in these. */ -}}
{{- $index := $v.cluster.index.bundled -}}
{{- range $labels := list $v.nodeSelector $index.nodeSelector $v.podLabels $v.podAnnotations $v.podMonitor.labels $v.alerts.labels $v.dashboard.labels -}}
{{- range $key, $value := $labels -}}
{{- if kindIs "invalid" $value }}{{ $_ := unset $labels $key }}{{ else }}{{ $_ := set $labels $key (include "tierd.text" $value) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- range concat $v.extraEnv $v.tolerations $index.tolerations -}}
{{- if not (kindIs "invalid" .value) }}{{ $_ := set . "value" (include "tierd.text" .value) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/*
Takes a section and its defaults. A blank list or mapping becomes empty, which is how Helm removes a
default. Any other blank value takes its default, except that caKey may be "". A value whose
default is a string becomes one, except for the number and the flag that are blank by default.
*/}}
{{- define "tierd.fill" -}}
{{- $section := index . 0 -}}
{{- range $key, $default := index . 1 -}}
{{- $value := index $section $key -}}
{{- if kindIs "map" $default -}}
{{- $value = $value | default dict -}}
{{- if and $default (ne $key "labels") }}{{ include "tierd.fill" (list $value $default) }}{{ end -}}
{{- else if kindIs "slice" $default -}}
{{- $value = ternary $value list (kindIs "slice" $value) | compact -}}
{{- else if or (kindIs "invalid" $value) (and (eq (toString $value) "") (ne $key "caKey")) -}}
{{- $value = $default -}}
{{- else if and (kindIs "string" $default) (not (kindIs "slice" $value)) (not (has $key (list "maxBlocks" "requireDrive"))) -}}
{{- $value = include "tierd.text" $value -}}
{{- end -}}
{{- $_ := set $section $key $value -}}
{{- end -}}
{{- end -}}

{{- define "tierd.dropBlanks" -}}
{{- range $key, $value := . -}}
{{- if kindIs "map" $value }}{{ include "tierd.dropBlanks" $value }}{{ end -}}
{{- if has (toJson $value) (list "null" "{}" `""`) }}{{ $_ := unset $ $key }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* A scalar as a string. toString would write 20260101 as 2.0260101e+07. */}}
{{- define "tierd.text" -}}
{{- ternary . (toJson .) (kindIs "string" .) -}}
{{- end -}}

{{/* A folder without doubled or trailing slashes. */}}
{{- define "tierd.folder" -}}
{{- regexReplaceAll "/+" . "/" | trimSuffix "/" -}}
{{- end -}}
