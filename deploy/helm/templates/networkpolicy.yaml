{{- include "tierd.cleanValues" . -}}
{{- if .Values.networkPolicy.enabled }}
{{- /* A rule with no peers would let everyone in, so an empty list gives no rule. */}}
{{- $rules := list }}
{{- with .Values.networkPolicy.metricsFrom }}
{{- $rules = append $rules (dict "from" . "ports" (list (dict "port" "http"))) }}
{{- end }}
{{- with and .Values.grpc.enabled .Values.networkPolicy.grpcFrom }}
{{- $rules = append $rules (dict "from" . "ports" (list (dict "port" "grpc"))) }}
{{- end }}
{{- if .Values.cluster.enabled }}
{{- $daemons := dict "podSelector" (dict "matchLabels" (include "tierd.selector" . | fromYaml)) }}
{{- $rules = append $rules (dict "from" (list $daemons) "ports" (list (dict "port" "peer"))) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tierd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tierd.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{ toJson $rules }}
{{- end }}
