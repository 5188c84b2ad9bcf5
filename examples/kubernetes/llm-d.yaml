# Model servers for llm-d, each using the tierd of its node. Point an InferencePool at these labels,
# and the router's KV-event subscriber at port 5557. See docs/vllm.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-d-decode
spec:
  replicas: 2
  selector:
    matchLabels: {llm-d.ai/model: qwen3-8b, llm-d.ai/role: decode}
  template:
    metadata:
      labels: {llm-d.ai/model: qwen3-8b, llm-d.ai/role: decode}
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
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://*:5557",
              "topic": "kv@$(POD_IP):8000@Qwen/Qwen3-8B"}
          env:
            - {name: PYTHONPATH, value: /opt/tierd-client}
            - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
            - name: TIERD_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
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
