"""Runs many sequences of uneven lengths, whose states lie in pages."""
