# A value that is blank or null takes its default. A blank list or mapping is empty.
# A parent chart may also set `enabled`, for `condition: tierd.enabled`. Only the parent reads it.

image:
  repository: tierd # No image is published: build the Dockerfile and push it.
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# The daemon's user. CUDA IPC may need it to be the engines' user; 0 is allowed for that.
runAsUser: 10001
runAsGroup: 10001

socket:
  hostPath: /run/tierd # The folder on the node. Pods mount it at /run/tierd.
  mode: "0755" # "0750" lets in only runAsUser, root and members of runAsGroup.

# Sizes are a number and one of Mi, Gi, Ti, M, G and T.
ram:
  size: 4Gi
  # A folder on the node's tmpfs or hugetlbfs, such as /dev/shm/tierd. RAM then keeps its blocks when
  # the pod is replaced, and keeps its memory until you remove the folder: see docs/sizing.md.
  path: ""
  hugePages: "" # With a path on hugetlbfs, its page size, such as 2Mi or 1Gi.

index:
  # On all of the node's tiers. Each adds 400 bytes to the memory limit, or 450 with encryption.
  maxBlocks: "" # Default: RAM's and the disk's size over blockSize, and at least 1000000.
  blockSize: 1Mi # The engines' mean block size, or less. It may be in Ki.

disk:
  enabled: false
  size: 100Gi
  type: hostPath # hostPath outlives the pod. emptyDir and claim (one for each pod) end with it.
  hostPath: /var/lib/tierd # Or a list, with a folder on each drive. They share the size equally.
  # Whether to refuse a hostPath that is on the node's root disk, as it is when its drive is missing.
  requireDrive: "" # Default: yes, unless it already holds blocks or is in /var but not /var/mnt.
  storageClassName: "" # For a claim. Default: the cluster's.

shared:
  enabled: false
  size: 1Ti
  # Give one of these three.
  existingClaim: "" # ReadWriteMany, in the release's namespace. Blocks go in its folder `tierd`.
  url: "" # Such as s3://bucket/prefix?region=eu-west-1. It lands in a ConfigMap.
  urlSecret: "" # A Secret with the key `url`, for one that holds a password.
  credentialsSecret: "" # Its keys, such as AWS_ACCESS_KEY_ID, become the daemon's variables.
  # A Secret with ca.crt. End a valkeys:// URL with ?ssl_ca_certs=/etc/tierd-shared-ca/ca.crt.
  caSecret: ""

# Encrypts the blocks on disk and on the shared tier. A change of these values rolls the pods.
encryption:
  # Each of its keys holds 32 random bytes, or their base64. Never overwrite one: add another.
  existingSecret: ""
  key: "" # The key of that Secret that encrypts new blocks.
  oldKeys: [] # Up to 8 more of its keys, whose blocks stay readable.
  refuseClearText: false # Whether blocks that were stored without encryption are misses.

cluster:
  enabled: false # The fleet index, and reads from other nodes.
  port: 9472
  # A Secret with the key `secret`: one line of at least 16 characters. Default: generated.
  existingSecret: ""
  tls:
    existingSecret: "" # With tls.crt and tls.key. It turns on TLS between peers.
    caKey: ca.crt # The key with their signer's certificate; "" if tls.crt signs itself.
  index:
    urlSecret: "" # A Secret with the key `url`, for your own Valkey or Redis. Default: bundled.
    # A Secret with ca.crt. End the URL with ?ssl_ca_certs=/etc/tierd-index-ca/ca.crt.
    caSecret: ""
    bundled:
      image: docker.io/valkey/valkey:9.1
      memory: 1Gi # Its limit. The index may take three quarters.
      cpu: 500m
      # A Secret with the key `password`, of letters and digits only. Default: generated.
      existingSecret: ""
      nodeSelector: {}
      tolerations: []

# With none, there is no authentication. Such as {acme: {ramQuota: 16Gi, diskQuota: 200Gi}, blue: {}}.
tenants: {}
tokens:
  existingSecret: "" # Needed with tenants: it has a key for each, named after it, with its token.
  adminKey: "" # A key of that Secret with the admin's token, which `tierd top` in the pod then uses.

gpu:
  enabled: false # Shows the daemon every GPU without requesting one, for CUDA IPC.
  count: 8 # The most GPUs that a node has.
  hostMemory: 1Gi # Added to the memory limit, for the CUDA driver and the first GPU's context.
  contextMemory: 512Mi # Added for each further GPU's context.
  runtimeClassName: "" # Some clusters need nvidia here, others a CDI entry in podAnnotations.

listenHost: 0.0.0.0 # "::" where pods have only IPv6.
http:
  port: 9470
grpc:
  enabled: false # TCP, behind a Service that keeps each caller on its own node.
  port: 9471
  tls: # Without it, tokens and blocks travel in clear text. A renewed Secret rolls no pod.
    existingSecret: "" # With tls.crt and tls.key, as cert-manager makes it. It turns on TLS.
    # With it, each client needs a certificate that this Secret's CA signed. It may be the same one.
    clientCaSecret: ""
    clientCaKey: ca.crt

flushSeconds: 20 # How long a stopping daemon writes. Above 300, a change rolls the pods.

# Any other setting of docs/settings.md, such as {log_level: debug, ram: {pin_percent: 25}}.
settings: {}

resources:
  cpu: "1" # A request.
  cpuLimit: "" # Default: none, since throttling stalls copies.
  extraMemory: 256Mi # Added to the memory limit, for inline messages and the page cache.

# Their fields replace the chart's own, for the daemon's container and for its pod.
securityContext: {} # Such as {privileged: true}.
podSecurityContext: {} # Such as {seLinuxOptions: {type: spc_t}}.

updateStrategy: RollingUpdate # Or OnDelete, to replace each pod yourself.
maxUnavailable: 1 # A number of nodes, or a share such as 10%.
minReadySeconds: 0 # How long a new pod must be ready before the update goes on.
startupSeconds: 600 # How long a start may take, with a large disk index to load.

priorityClass:
  existing: "" # Use this class, and create none.
  value: 1000000 # Of the class that the chart creates. It never preempts a pod.

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector: {}
affinity: {}
serviceAccountName: "" # One of yours, to give the daemon a cloud role for s3://.
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

networkPolicy:
  enabled: false
  # Lists of NetworkPolicy peers. An empty one lets no pod in. Daemons may always reach each other.
  metricsFrom: [] # Prometheus.
  grpcFrom: [] # Routers, and other clients over TCP.

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

dashboard:
  enabled: false # A ConfigMap for Grafana's sidecar.
  labels: {grafana_dashboard: "1"}
