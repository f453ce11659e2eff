"""Speculative decoding: a drafter guesses a few tokens, and one forward checks them all."""
