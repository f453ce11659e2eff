"""Runs `model.generate`'s loop over tokens on a decode step of kernels, in a CUDA graph."""
