"""The one layout of packed weights, and the modules that hold them."""
