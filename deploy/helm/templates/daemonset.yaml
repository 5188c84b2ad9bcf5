{{- include "tierd.cleanValues" . -}}
{{- $drives := include "tierd.drives" . | fromJsonArray -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tierd.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tierd.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
      maxSurge: 0 # One daemon locks the socket and the disk folder.
  template:
    metadata:
      labels:
        {{- include "tierd.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        kubectl.kubernetes.io/default-container: tierd
        checksum/settings: {{ include "tierd.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      priorityClassName: {{ include "tierd.priorityClass" . | quote }}
      # Calls drain for up to 6 s before the flush starts.
      terminationGracePeriodSeconds: {{ add .Values.flushSeconds 15 }}
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName | quote }}
      {{- end }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- else }} []
        {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes host folders for root, and fsGroup does not apply to them.
        - name: folders
          {{- include "tierd.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              owner={{ int64 .Values.runAsUser }}:{{ int64 .Values.runAsGroup }}
              chown $owner /run/tierd
              chmod {{ .Values.socket.mode }} /run/tierd
              {{- range $drives }}
              mkdir -p -m 0700 {{ .mount }}/blocks && chown -hR $owner {{ .mount }}/blocks ||
                {{ if rest $drives }}echo "cannot prepare the drive at {{ .mount }}" >&2{{ else }}exit{{ end }}
              {{- end }}
              {{- if and .Values.shared.enabled .Values.shared.existingClaim }}
              timeout -s KILL 10 install -d -m 0700 -o ${owner%:*} -g ${owner#*:} /mnt/shared/tierd ||
                echo "cannot prepare the shared volume: let $owner write to its folder tierd" >&2
              {{- end }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER]}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            {{- include "tierd.folderMounts" . | nindent 12 }}
      containers:
        - name: tierd
          {{- include "tierd.image" . | nindent 10 }}
          args: [serve, --config, /etc/tierd/tierd.yaml]
          env:
            - name: TIERD_CLUSTER_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if .Values.gpu.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
            {{- if and .Values.tenants .Values.tokens.adminKey }}
            - {name: TIERD_TOKEN_FILE, value: /etc/tierd-tokens/{{ .Values.tokens.adminKey }}}
            {{- end }}
            {{- if .Values.cluster.enabled }}
            {{- include "tierd.clusterEnv" . | nindent 12 }}
            {{- end }}
            {{- with and .Values.shared.enabled .Values.shared.urlSecret }}
            - name: TIERD_SHARED_URL
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            {{- end }}
            {{- if and .Values.shared.enabled .Values.shared.caSecret }}
            - {name: AWS_CA_BUNDLE, value: /etc/tierd-shared-ca/ca.crt}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with and .Values.shared.enabled .Values.shared.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.http.port }}}
            {{- if .Values.grpc.enabled }}
            - {name: grpc, containerPort: {{ .Values.grpc.port }}}
            {{- end }}
            {{- if .Values.cluster.enabled }}
            - {name: peer, containerPort: {{ .Values.cluster.port }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: {{ .Values.resources.cpu | quote }}
              memory: {{ include "tierd.memory" . }}
            limits:
              memory: {{ include "tierd.memory" . }}
          securityContext:
            runAsUser: {{ int64 .Values.runAsUser }}
            runAsGroup: {{ int64 .Values.runAsGroup }}
            runAsNonRoot: {{ ne (int64 .Values.runAsUser) 0 }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/tierd, readOnly: true}
            {{- range $name, $_ := include "tierd.secretVolumes" . | fromJson }}
            - {name: {{ $name }}, mountPath: /etc/tierd-{{ $name }}, readOnly: true}
            {{- end }}
            {{- include "tierd.folderMounts" . | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "tierd.name" . }}}
        {{- range $name, $secret := include "tierd.secretVolumes" . | fromJson }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        - name: socket
          hostPath: {path: {{ quote .Values.socket.hostPath }}, type: DirectoryOrCreate}
        {{- if eq .Values.disk.type "hostPath" }}
        {{- range $drives }}
        - name: {{ .name }}
          hostPath: {path: {{ quote .host }}, type: DirectoryOrCreate}
        {{- end }}
        {{- else if .Values.disk.enabled }}
        - name: disk
          {{- if eq .Values.disk.type "emptyDir" }}
          emptyDir: {sizeLimit: {{ include "tierd.diskVolumeSize" . }}}
          {{- else }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                {{- with .Values.disk.storageClassName }}
                storageClassName: {{ quote . }}
                {{- end }}
                resources:
                  requests: {storage: {{ include "tierd.diskVolumeSize" . }}}
          {{- end }}
        {{- end }}
        {{- if and .Values.shared.enabled .Values.shared.existingClaim }}
        - name: shared
          persistentVolumeClaim: {claimName: {{ quote .Values.shared.existingClaim }}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
