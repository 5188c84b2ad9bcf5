# vLLM's stock image, using the tierd of its node. See docs/vllm.md.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  initContainers:
    - name: tierd-client
      image: tierd:0.1.0
      command: [python, -m, tierd_client.copy_to, /opt/tierd-client]
      volumeMounts:
        - {name: tierd-client, mountPath: /opt/tierd-client}
  containers:
    - name: vllm
      image: vllm/vllm-openai:v0.35.0
      command: [vllm, serve, Qwen/Qwen3-8B]
      args:
        - --kv-transfer-config
        - >-
          {"kv_connector": "TierdConnector", "kv_connector_module_path": "tierd_client.vllm",
          "kv_role": "kv_both"}
      env:
        - {name: PYTHONPATH, value: /opt/tierd-client}
        - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
        - name: TIERD_POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      ports:
        - {name: http, containerPort: 8000}
      readinessProbe:
        httpGet: {path: /health, port: http}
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
