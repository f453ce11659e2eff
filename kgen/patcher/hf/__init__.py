"""All that knows transformers' insides: the guard, the swaps, `generate` and checkpoints."""
