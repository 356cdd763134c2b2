"""Texts that are lists of numbers."""

import numpy as np

from jaxseq.train.readers.lines import Malformed

_LARGEST = float(np.finfo(np.float32).max)


def to_frames(line: int, name: str, value: object) -> list[list[float]]:
    """The frames of the field `name`: a list of numbers, or of equally long lists of them."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if not isinstance(value, list):
        raise Malformed(line, f"`{name}` must be a list of numbers, as JSON Lines can hold")
    is_nested = bool(value) and hasattr(value[0], "__len__")
    frames = []
    for index, entry in enumerate(value):
        entry = entry.tolist() if hasattr(entry, "tolist") else entry
        frame = entry if is_nested and isinstance(entry, list) else [entry]
        where = f"`{name}`, at index {index},"
        for number in frame:
            if isinstance(number, bool) or not isinstance(number, int | float):
                found = "null" if number is None else repr(number)[:40]
                raise Malformed(line, f"{where} has {found}, which is not a number")
            if not abs(number) <= _LARGEST:
                found = "NaN" if number != number else "a number that is infinite or too large"
                raise Malformed(line, f"{where} has {found}")
        if not frame:
            raise Malformed(line, f"{where} has a frame of width 0")
        frames.append(list(map(float, frame)))
        if len(frame) != len(frames[0]):
            raise Malformed(
                line, f"{where} has width {len(frame)}, but it starts with width {len(frames[0])}"
            )
    return frames
