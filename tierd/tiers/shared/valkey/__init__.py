"""The shared tier's backend for a Valkey or Redis server or cluster."""
