"""Reads checkpoints as they are published. `scheme.py` and `errors.py` need no torch."""
