{{- include "tierd.cleanValues" . -}}
{{- if not .Values.priorityClass.existing }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "tierd.priorityClass" . }}
  labels:
    {{- include "tierd.labels" . | nindent 4 }}
value: {{ int64 .Values.priorityClass.value }}
preemptionPolicy: Never
description: Keeps tierd on a node under pressure. A cache never evicts an engine to make room.
{{- end }}
