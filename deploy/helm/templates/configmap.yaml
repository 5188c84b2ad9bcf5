{{- include "tierd.cleanValues" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tierd.metadata" . | nindent 2 }}
data:
  tierd.yaml: |
    {{- include "tierd.settings" . | nindent 4 }}
