# llama.cpp's server on a CPU node, using the tierd of that node. See docs/llama-cpp.md.
# Build its image, and put model.gguf in a PersistentVolumeClaim named models:
#
#   docker build --build-arg EXTRAS=llama -t tierd:0.1.0-llama .
#   docker build -f examples/kubernetes/llama.Dockerfile -t tierd-llama:0.1.0 .
apiVersion: v1
kind: Pod
metadata:
  name: llama
spec:
  securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
  containers:
    - name: llama
      image: tierd-llama:0.1.0
      args:
        - llama
        - --listen=0.0.0.0:8080
        - --scratch=/scratch
        - --
        - /opt/llama/bin/llama-server
        - --model
        - /models/model.gguf
        - --ctx-size
        - "32768"
        - --parallel
        - "4"
        - --threads
        - "8"
        - --metrics
      env:
        - {name: TIERD_ADDRESS, value: "unix:///run/tierd/tierd.sock"}
        - name: TIERD_POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - {name: XDG_CACHE_HOME, value: /models/.cache} # The model's hash is remembered here.
      ports:
        - {name: http, containerPort: 8080}
      readinessProbe:
        httpGet: {path: /health, port: http}
      resources:
        requests: {cpu: "8", memory: 16Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The folder, not the socket: a restarted daemon makes a new one.
        - {name: tierd, mountPath: /run/tierd, readOnly: true}
        - {name: models, mountPath: /models}
        - {name: scratch, mountPath: /scratch}
  volumes:
    - name: tierd
      hostPath: {path: /run/tierd, type: DirectoryOrCreate} # The server starts without tierd too.
    - name: models
      persistentVolumeClaim: {claimName: models}
    - name: scratch # When it is full, requests are computed and not cached.
      emptyDir: {medium: Memory, sizeLimit: 4Gi}
