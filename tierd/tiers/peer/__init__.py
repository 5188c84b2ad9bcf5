"""The peer tier: reading blocks from other nodes, and letting them read from this one."""
