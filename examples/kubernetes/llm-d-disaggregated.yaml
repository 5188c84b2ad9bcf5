# Prefill and decode in separate pods, for llm-d. NIXL moves a prompt's blocks from the prefiller to
# the decoder, and each pod also uses the tierd of its node. Point an InferencePool at the model's
# label and port 8000, and mount the ConfigMap in its endpoint picker. See docs/vllm-shapes.md.
# This router guesses which pod has a prompt. llm-d.yaml shows how KV events can tell it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llm-d-pd-router
data:
  config.yaml: |
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: always-disagg-pd-decider
      - type: disagg-profile-handler
        parameters:
          deciders: {prefill: always-disagg-pd-decider}
      - type: prefill-filter
      - type: decode-filter
      - type: approx-prefix-cache-producer
      - type: prefix-cache-scorer
      - type: queue-scorer
      - type: max-score-picker
    schedulingProfiles:
      - name: prefill
        plugins:
          - {pluginRef: prefill-filter}
          - {pluginRef: prefix-cache-scorer, weight: 2.0}
          - {pluginRef: queue-scorer, weight: 1.0}
          - {pluginRef: max-score-picker}
      - name: decode
        plugins:
          - {pluginRef: decode-filter}
          - {pluginRef: queue-scorer, weight: 1.0}
          - {pluginRef: max-score-picker}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-d-pd-prefill
spec:
  selector:
    matchLabels: {llm-d.ai/model: qwen3-8b-pd, llm-d.ai/role: prefill}
  template:
    metadata:
      labels: {llm-d.ai/model: qwen3-8b-pd, llm-d.ai/role: prefill}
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
            - --port=8000
            - --kv-transfer-config
            - >-
              {"kv_connector": "MultiConnector", "kv_role": "kv_both",
              "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {"connectors": [
              {"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
              {"kv_connector": "TierdConnector", "kv_connector_module_path": "tierd_client.vllm",
              "kv_role": "kv_both"}]}}
          env:
            - {name: PYTHONPATH, value: /opt/tierd-client}
            - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
            - name: TIERD_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # The sidecar reuses a connection for 90 s, and vLLM would close it after 5.
            - {name: VLLM_HTTP_TIMEOUT_KEEP_ALIVE, value: "120"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: nixl, containerPort: 5600}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: tierd, mountPath: /run/tierd, readOnly: true}
            - {name: tierd-client, mountPath: /opt/tierd-client, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tierd, hostPath: {path: /run/tierd, type: DirectoryOrCreate}}
        - {name: tierd-client, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-d-pd-decode
spec:
  selector:
    matchLabels: {llm-d.ai/model: qwen3-8b-pd, llm-d.ai/role: decode}
  template:
    metadata:
      labels: {llm-d.ai/model: qwen3-8b-pd, llm-d.ai/role: decode}
    spec:
      initContainers:
        - name: tierd-client
          image: tierd:0.1.0
          command: [python, -m, tierd_client.copy_to, /opt/tierd-client]
          volumeMounts:
            - {name: tierd-client, mountPath: /opt/tierd-client}
        # It sends each request to the prefiller that the router chose, and then to this pod's vLLM.
        - name: routing-sidecar
          image: ghcr.io/llm-d/llm-d-router-disagg-sidecar:v0.10.0
          restartPolicy: Always
          args: [--port=8000, --model-server-port=8200, --kv-connector=nixlv2, --secure-proxy=false]
          ports:
            - {name: sidecar, containerPort: 8000}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8200
            - --kv-transfer-config
            - >-
              {"kv_connector": "MultiConnector", "kv_role": "kv_both",
              "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {"connectors": [
              {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"},
              {"kv_connector": "TierdConnector", "kv_connector_module_path": "tierd_client.vllm",
              "kv_role": "kv_both"}]}}
          env:
            - {name: PYTHONPATH, value: /opt/tierd-client}
            - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
            - name: TIERD_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8200}
            - {name: nixl, containerPort: 5600}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: tierd, mountPath: /run/tierd, readOnly: true}
            - {name: tierd-client, mountPath: /opt/tierd-client, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tierd, hostPath: {path: /run/tierd, type: DirectoryOrCreate}}
        - {name: tierd-client, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
