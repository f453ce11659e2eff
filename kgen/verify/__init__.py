"""Proves generated files right: on a GPU, in the interpreter, and by compiling them."""
