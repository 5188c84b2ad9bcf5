"""The `tierd` command. `main.py` starts it, and `parsing.py` lists its subcommands."""
