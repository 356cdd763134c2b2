"""Checksums, by which a damaged file is told from the one that was written."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from jax.typing import ArrayLike


def checksum(description: object, arrays: Iterable[ArrayLike] = ()) -> str:
    """The SHA-256 of a value that JSON can hold, followed by some arrays."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for array in map(np.asarray, arrays):
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
