"""What the engine adapters share.

An adapter parses its `options`, and names a namespace for each shard of each of its KV `groups`,
from a hash of the `weights`. Its `transfers` and other calls turn failures into `misses`, which its
`metrics` count. `gpu_reports` tells the daemon what the engine itself holds.
"""
