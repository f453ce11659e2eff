"""Reads checkpoints as they are published. `quant_config.py` and `errors.py` need no torch."""
