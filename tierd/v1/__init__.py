"""Version 1 of the protocol, which the daemon and the client share.

`make stubs` generates the *_pb2 modules from proto/. Do not edit those.
"""
