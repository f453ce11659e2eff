"""Fits the gated delta net to transformers' calls and caches."""
