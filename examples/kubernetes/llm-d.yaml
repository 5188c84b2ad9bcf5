# Model servers for llm-d, each using the tierd of its node, and the router's configuration for
# them. Point an InferencePool at these labels and port 8000, and mount the ConfigMap in its
# endpoint picker. See docs/llm-d.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llm-d-router
data:
  config.yaml: |
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: token-producer
        parameters:
          modelName: Qwen/Qwen3-8B
          vllm: {url: "http://localhost:8000"} # `vllm launch render`, in the router's pod.
      - type: endpoint-notification-source
      - type: metrics-data-source
      - type: core-metrics-extractor
      - type: single-profile-handler
      - type: precise-prefix-cache-producer
        parameters:
          tokenProcessorConfig: {blockSizeTokens: 16} # The engine's --block-size.
          kvEventsConfig:
            # No replaySocketPort: with one, a restarted router ignores each engine that has
            # published more than its replay buffer holds.
            podDiscoveryConfig: {socketPort: 5557}
          indexerConfig:
            kvCacheBackendConfigs: # List all three: the defaults differ between releases.
              - {name: gpu, weight: 1.0}
              - {name: cpu, weight: 0.8} # tierd's RAM.
              - {name: storage, weight: 0.5} # tierd's disk.
            kvBlockIndexConfig:
              inMemoryConfig: {size: 100000000, podCacheSize: 64} # At least 2 for each replica.
      - type: prefix-cache-scorer
        parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
      - type: queue-scorer
      - type: max-score-picker
    dataLayer:
      sources:
        - pluginRef: metrics-data-source
          extractors: [{pluginRef: core-metrics-extractor}]
        - pluginRef: endpoint-notification-source
          extractors: [{pluginRef: precise-prefix-cache-producer}]
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: prefix-cache-scorer, weight: 2.0}
          - {pluginRef: queue-scorer, weight: 1.0}
          - {pluginRef: max-score-picker}
---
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
            - --block-size=16
            # keep_tokens leaves prompt text in tierd, and on its disk. Without it, a new pod can
            # announce only the blocks that the router still knows, and a new router knows none.
            - --kv-transfer-config
            - >-
              {"kv_connector": "TierdConnector", "kv_connector_module_path": "tierd_client.vllm",
              "kv_role": "kv_both", "kv_connector_extra_config": {"keep_tokens": true}}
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
            - {name: kv-events, containerPort: 5557} # Data-parallel rank N uses 5557 + N.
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
