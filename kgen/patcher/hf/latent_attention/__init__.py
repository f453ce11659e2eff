"""Fits latent attention to transformers' calls and caches."""
