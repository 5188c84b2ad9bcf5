"""Moves calls and bytes between this process and the daemon. Nothing here is public.

A get goes from `Blocks` to a `pipeline`, which takes slots from `windows` and offers them to the
daemon through `calls`. Each call runs in a `session`, over `sockets` or the gRPC `channel`.
`threads` and `resources` keep all that safe from interrupts and shortages.
"""
