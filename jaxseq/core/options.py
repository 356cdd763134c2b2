"""Hands a function's options on to another, so that each signature can list them all."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def options_for(fn: Callable[..., object], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `given`, which is usually `locals()`, that `fn` takes as keyword-only options."""
    return {name: given[name] for name in _keywords(fn) if name in given}


def takes(fn: Callable[..., object], name: str) -> bool:
    """Whether `fn` has an argument of this name."""
    return name in inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters


@functools.cache
def _keywords(fn: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
