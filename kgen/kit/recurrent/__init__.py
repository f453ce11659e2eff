"""What the families of mixers with a short convolution share."""
