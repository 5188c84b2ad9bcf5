apiVersion: v2
name: tierd
description: A per-node daemon that keeps LLM KV-cache blocks in RAM, on disk and on a shared volume
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
