"""The ways to run a convolution."""
