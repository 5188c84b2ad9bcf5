{{- include "tierd.cleanValues" . -}}
{{- if and .Values.cluster.enabled (not .Values.cluster.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tierd.metadata" . | nindent 2 }}
data:
  {{ include "tierd.generated" (list .Release.Namespace (include "tierd.name" .) "secret") }}
{{- end }}
