"""The operations on blocks, one file each. Nothing here names a lower tier.

No operation may be cancelled: a copy or a read runs on in its thread, and the memory that it uses
must stay held until it ends. To end one early, use `Call.hurry`.
"""
