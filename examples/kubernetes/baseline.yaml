# A client in a namespace under Pod Security `baseline`, which refuses hostPath but admits a claim.
# An administrator makes one PersistentVolume for each namespace that may reach the daemon.
apiVersion: v1
kind: Namespace
metadata:
  name: engines
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: tierd-socket-engines
spec:
  # With no node affinity, each pod gets the folder of the node that it runs on.
  hostPath: {path: /run/tierd, type: Directory}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: engines, name: tierd-socket}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tierd-socket
  namespace: engines
spec:
  volumeName: tierd-socket-engines
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: baseline-client
  namespace: engines
spec:
  restartPolicy: OnFailure
  containers:
    - name: client
      image: tierd:0.1.0
      command:
        - python
        - -uc
        - |
          from tierd_client import Client, block_keys

          with Client(timeout=30) as client:
              blocks = client.namespace("baseline-example", block_bytes=4096)
              keys = block_keys(range(16), block_tokens=16)
              blocks.put(keys, bytes(4096))
              holder = blocks.locate(keys)[0]
              print(f"stored by {holder.pod} on {holder.node}")
      env:
        - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
        - name: TIERD_POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      securityContext:
        runAsUser: 2000
        runAsGroup: 2000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tierd, mountPath: /run/tierd, readOnly: true}
  volumes:
    - name: tierd
      persistentVolumeClaim: {claimName: tierd-socket, readOnly: true}
