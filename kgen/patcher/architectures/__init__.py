"""One file for each architecture, which names the part of each of its classes."""
