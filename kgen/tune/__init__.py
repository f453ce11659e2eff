"""Searches for the fastest tiles on this GPU."""
