"""Batching on the host, in NumPy."""

from jaxseq.data.batcher import Batch, Batcher

__all__ = ["Batch", "Batcher"]
