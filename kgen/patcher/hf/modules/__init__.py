"""Kernels for single modules, which serve the models and the calls that whole layers do not."""
