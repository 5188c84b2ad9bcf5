# What a blank value falls back to. Helm drops the default of a value that is null, and hides
# values.yaml from templates, so this repeats it. A test keeps the two equal.
image:
  repository: tierd
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
runAsUser: 10001
runAsGroup: 10001
socket: {hostPath: /run/tierd, mode: "0755"}
ram: {size: 4Gi, path: "", hugePages: ""}
index: {maxBlocks: "", blockSize: 1Mi}
disk: {enabled: false, size: 100Gi, type: hostPath, hostPath: /var/lib/tierd, requireDrive: "",
  storageClassName: ""}
shared: {enabled: false, size: 1Ti, existingClaim: "", url: "", urlSecret: "", credentialsSecret: "",
  caSecret: ""}
encryption: {existingSecret: "", key: "", oldKeys: [], refuseClearText: false}
cluster:
  enabled: false
  port: 9472
  existingSecret: ""
  tls: {existingSecret: "", caKey: ca.crt}
  index:
    urlSecret: ""
    caSecret: ""
    bundled:
      image: docker.io/valkey/valkey:9.1
      memory: 1Gi
      cpu: 500m
      existingSecret: ""
      nodeSelector: {}
      tolerations: []
tenants: {}
tokens: {existingSecret: "", adminKey: ""}
gpu: {enabled: false, count: 8, hostMemory: 1Gi, contextMemory: 512Mi, runtimeClassName: ""}
listenHost: 0.0.0.0
http: {port: 9470}
grpc:
  enabled: false
  port: 9471
  tls: {existingSecret: "", clientCaSecret: "", clientCaKey: ca.crt}
flushSeconds: 20
settings: {}
resources: {cpu: "1", cpuLimit: "", extraMemory: 256Mi}
securityContext: {}
podSecurityContext: {}
updateStrategy: RollingUpdate
maxUnavailable: 1
minReadySeconds: 0
startupSeconds: 600
priorityClass: {existing: "", value: 1000000}
tolerations:
- {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector: {}
affinity: {}
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
networkPolicy:
  enabled: false
  metricsFrom: []
  grpcFrom: []
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
