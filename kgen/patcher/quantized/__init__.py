"""Quantized checkpoints: their formats, our one layout of packed weights, and its modules."""
