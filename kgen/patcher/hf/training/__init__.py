"""Swaps for a model that is being trained, whose kernels have backward passes."""
