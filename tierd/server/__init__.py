"""The daemon's sockets and handlers. `build.py` makes the tiers, and `daemon.py` runs it all."""
