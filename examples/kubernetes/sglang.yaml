# SGLang's stock image, using the tierd of its node. See docs/sglang.md.
apiVersion: v1
kind: Pod
metadata:
  name: sglang
spec:
  initContainers:
    - name: tierd-client
      image: tierd:0.1.0
      command: [python, -m, tierd_client.copy_to, /opt/tierd-client]
      volumeMounts:
        - {name: tierd-client, mountPath: /opt/tierd-client}
  containers:
    - name: sglang
      image: lmsysorg/sglang:v1.0.1
      command: [python3, -m, sglang.launch_server, --model-path=Qwen/Qwen3-8B]
      args:
        - --host=0.0.0.0
        - --enable-metrics
        - --page-size=64
        - --enable-hierarchical-cache
        - --hicache-storage-backend=dynamic
        - --hicache-storage-backend-extra-config
        # Change weights_id whenever the weights change.
        - >-
          {"backend_name": "tierd", "module_path": "tierd_client.sglang",
          "class_name": "TierdStorage", "hicache_storage_pass_prefix_keys": true,
          "weights_id": "qwen3-8b-1"}
      env:
        - {name: PYTHONPATH, value: /opt/tierd-client}
        - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
        - name: TIERD_POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      ports:
        - {name: http, containerPort: 30000}
      readinessProbe:
        # Not /health, which generates a token and takes longer than a probe's one second.
        httpGet: {path: /ready, port: http}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        # The folder, not the socket: a restarted daemon makes a new one.
        - {name: tierd, mountPath: /run/tierd, readOnly: true}
        - {name: tierd-client, mountPath: /opt/tierd-client, readOnly: true}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: tierd
      hostPath: {path: /run/tierd, type: DirectoryOrCreate} # The engine starts without tierd too.
    - name: tierd-client
      emptyDir: {}
    - name: shm # For the engine's own processes.
      emptyDir: {medium: Memory}
