{{- include "tierd.cleanValues" . -}}
{{- if include "tierd.bundlesIndex" . }}
{{- $index := .Values.cluster.index.bundled }}
{{- $memory := include "tierd.bytes" $index.memory }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tierd.indexMetadata" . | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each hear from some of the nodes.
  selector:
    matchLabels:
      {{- include "tierd.indexSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tierd.indexSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: {{ include "tierd.priorityClass" . | quote }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- else }} []
        {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $index.nodeSelector | toJson }}
      tolerations: {{ toJson $index.tolerations }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: {{ quote $index.image }}
          command: [valkey-server]
          # It keeps nothing on disk: the daemons fill it again.
          args:
            - --requirepass
            - $(INDEX_PASSWORD)
            - --maxmemory
            - {{ div (mul $memory 3) 4 | quote }}
            - --save
            - ""
          env:
            {{- include "tierd.indexPassword" . | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests:
              cpu: {{ quote $index.cpu }}
              memory: {{ include "tierd.quantity" $memory }}
            limits:
              memory: {{ include "tierd.quantity" $memory }}
          securityContext:
            runAsUser: 999
            runAsGroup: 999
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tierd.indexMetadata" . | nindent 2 }}
spec:
  selector:
    {{- include "tierd.indexSelector" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- if not $index.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tierd.indexMetadata" . | nindent 2 }}
data:
  {{ include "tierd.generated" (list .Release.Namespace (include "tierd.indexName" .) "password") }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tierd.indexMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tierd.indexSelector" . | nindent 6 }}
  policyTypes: [Ingress, Egress] # With no egress rule, it dials nothing.
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "tierd.selector" . | nindent 14 }}
      ports:
        - port: valkey
{{- end }}
{{- end }}
