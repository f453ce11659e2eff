"""Fits the attention mixer to transformers' calls, attention functions and caches."""
