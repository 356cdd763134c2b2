"""What every search shares: the step function's contract, and the way in and out."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxseq.core.checks import Axes, as_integers, check_sizes, invalidate, require
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged import layouts
from jaxseq.ragged.array import Ragged, unchecked

Step: TypeAlias = Callable[[Any, Array], tuple[Any, Array]]
"""`(state, tokens [batch]) -> (state, logits [batch, vocabulary])`."""


def run_search(
    caller: str,
    search: Callable[..., Any],
    step: Step,
    state: Any,
    start: Any,
    *args: Any,
    **static: Any,
) -> Any:
    """Checks the common arguments, runs `search`, and refuses a result that came from NaN."""
    check_sizes(caller, minimum=0, max_length=static["max_length"])
    if static["eos_id"] is not None:
        check_sizes(caller, minimum=0, eos_id=static["eos_id"])
    start = jnp.asarray(as_integers(Axes(caller), "start_tokens", start, "batch"), jnp.int32)
    # A plain function may close over weights that change, so only a pytree is compiled just once.
    if not jax.tree_util.all_leaves([step]):
        search = _compiled(search, tuple(static))
    result, sound = search(step, state, start, *args, **static)
    require(sound, f"{caller}: `step` returned NaN logits, as it does when a cache overflows.")
    return result


def advance(
    step: Step, state: Any, tokens: Int[Array, " batch"], eos_id: int | None
) -> tuple[Any, Float[Array, "batch vocabulary"]]:
    """Calls `step` and checks what it returns."""
    state, logits = step(state, tokens)
    axes = Axes("decoding", batch=tokens.shape[0])
    axes.check("the logits of `step`", logits, "batch vocabulary")
    if eos_id is not None and eos_id >= axes["vocabulary"]:
        raise ValueError(f"`eos_id` is {eos_id}, but there are only {axes['vocabulary']} logits.")
    return state, logits.astype(accumulation_dtype(logits.dtype))


def as_ragged(tokens: Int[Array, "batch time"], lengths: Array, sound: Array) -> Ragged:
    """Drops the padding. Lengths are marked as bad unless the search was `sound`."""
    return unchecked(layouts.unpad(tokens, lengths, tokens.size), invalidate(lengths, sound))


@functools.cache
def _compiled(search: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(search, static_argnames=static)
