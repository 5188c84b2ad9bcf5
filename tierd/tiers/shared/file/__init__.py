"""The shared tier's backend for a volume that all nodes mount."""
