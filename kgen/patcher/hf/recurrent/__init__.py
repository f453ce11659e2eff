"""Fits the recurrent mixers to transformers' calls and caches."""
