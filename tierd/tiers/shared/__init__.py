"""The shared tier: one store that all nodes use. `base.py` says what a backend must do."""
