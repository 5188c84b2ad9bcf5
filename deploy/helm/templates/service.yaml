{{- include "tierd.cleanValues" . -}}
{{- if .Values.grpc.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tierd.metadata" . | nindent 2 }}
spec:
  internalTrafficPolicy: Local
  selector:
    {{- include "tierd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.grpc.port }}, targetPort: grpc}
{{- end }}
