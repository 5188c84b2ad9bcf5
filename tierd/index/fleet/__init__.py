"""The fleet index: a Valkey server that knows which node has which block. It holds no bytes."""
