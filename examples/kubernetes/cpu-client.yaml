# Shows blocks moving between the tiers, with no GPU and no model. On a laptop cluster:
#
#   helm install tierd deploy/helm -n tierd --create-namespace \
#     --set ram.size=256Mi,disk.enabled=true,disk.size=1Gi
#   kubectl apply -f examples/kubernetes/cpu-client.yaml
#   kubectl logs -f cpu-client
apiVersion: v1
kind: Pod
metadata:
  name: cpu-client
spec:
  restartPolicy: OnFailure
  containers:
    - name: client
      image: tierd:0.1.0 # It holds the client too.
      command:
        - python
        - -uc
        - |
          import os
          from collections import Counter
          from tierd_client import Client, block_keys

          def show(step):
              tiers = Counter(tier or "missing" for tier in blocks.lookup(keys).tiers)
              print(f"{step}: {dict(tiers)}")

          with Client(timeout=30) as client:
              print(f"pod {client.pod} on node {client.status().node}")
              blocks = client.namespace("example", block_bytes=1 << 20)
              keys = block_keys(list(os.urandom(512)), block_tokens=16)
              data = os.urandom(len(keys) << 20)
              show("at first")
              blocks.put(keys, data)
              show("after a put")
              blocks.demote(keys)
              show("after a demote")
              out = bytearray(len(data))
              assert blocks.get(keys, out) == len(keys) and out == data
              show("after a get of the same bytes")
      env:
        - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
        - name: TIERD_POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      resources:
        requests: {cpu: 100m, memory: 512Mi}
        limits: {memory: 512Mi}
      securityContext:
        runAsUser: 1000 # Any user will do.
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The folder, not the socket: a restarted daemon makes a new one.
        - {name: tierd, mountPath: /run/tierd, readOnly: true}
  volumes:
    - name: tierd
      hostPath: {path: /run/tierd, type: Directory}
