"""The daemon's settings: `schema.py` declares them, and `load.py` reads them."""
