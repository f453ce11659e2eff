"""Times generated files beside their peers and the GPU's limits."""
