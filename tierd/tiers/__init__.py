"""The places that hold blocks, one package each. `base.py` has the contract of the lower ones."""
