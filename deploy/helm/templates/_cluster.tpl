{{/* Not empty if the chart runs the fleet index. */}}
{{- define "tierd.bundlesIndex" -}}
{{- if and .Values.cluster.enabled (not .Values.cluster.index.urlSecret) }}true{{ end -}}
{{- end -}}

{{- define "tierd.indexName" -}}
{{- include "tierd.name" . | trunc 57 | trimSuffix "-" }}-index
{{- end -}}

{{/* Another name than the daemons', or their Service and their scrape would take it in. */}}
{{- define "tierd.indexSelector" -}}
app.kubernetes.io/name: tierd-index
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tierd.indexMetadata" -}}
name: {{ include "tierd.indexName" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tierd.indexSelector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tierd.indexPassword" -}}
- name: INDEX_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ .Values.cluster.index.bundled.existingSecret | default (include "tierd.indexName" .) | quote }}
      key: password
{{- end -}}

{{- define "tierd.clusterEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: TIERD_CLUSTER_ADVERTISE
  value: "{{ ternary "[$(POD_IP)]" "$(POD_IP)" (contains ":" .Values.listenHost) }}:{{ .Values.cluster.port }}"
{{- with .Values.cluster.index.urlSecret }}
- name: TIERD_CLUSTER_INDEX
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
{{- else }}
{{ include "tierd.indexPassword" . }}
- name: TIERD_CLUSTER_INDEX
  value: "valkey://:$(INDEX_PASSWORD)@{{ include "tierd.indexName" . }}.{{ .Release.Namespace }}.svc:6379"
{{- end }}
{{- end -}}

{{/* The data of a Secret with one random key, which an upgrade keeps. Takes namespace, name, key. */}}
{{- define "tierd.generated" -}}
{{- $old := (lookup "v1" "Secret" (index . 0) (index . 1)).data | default dict -}}
{{ index . 2 }}: {{ get $old (index . 2) | default (randAlphaNum 40 | b64enc) | quote }}
{{- end -}}
