"""The disk tier: blocks on this node's drives, which survive a restart.

`tier.py` is what the store calls. It reads through `drives.py`, and writes through `writer.py`.
Those run on the event loop. `drive.py` and `catalog.py` block, and run on each drive's threads.
So does `encrypted.py`, for a daemon with keys. `rekey.py` and `wipe.py` are background jobs.
"""
