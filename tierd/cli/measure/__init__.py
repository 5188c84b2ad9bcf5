"""The measurements of `tierd bench`. The scripts in benchmarks/ also use `harness.py`."""
