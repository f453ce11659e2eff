"""Fits a layer without a mixer to transformers. It has no layer in the cache."""
