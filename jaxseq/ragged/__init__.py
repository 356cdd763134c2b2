"""Ragged batches, their conversions and the operations on them."""
