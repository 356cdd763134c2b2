"""What every search shares: the step function's contract, and the way in and out."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    Lengths,
    as_array,
    as_integers,
    check_sizes,
    invalidate,
    require,
)
from jaxseq.core.compiling import with_default_typing
from jaxseq.core.loops import most_of_any_example
from jaxseq.decoding.state import release_caches
from jaxseq.ragged import layouts
from jaxseq.ragged.array import Ragged, unchecked

type EndTokens = int | Sequence[int] | None
"""One token that ends a sequence, or several. With `None` or `()`, no token does."""


class Step[State](Protocol):
    """Takes a pytree and each row's latest token, and returns the next pytree and logits."""

    def __call__(
        self, state: State, tokens: Int[Array, " batch"], /
    ) -> tuple[State, Float[Array, "batch vocabulary"]]: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments that all searches have."""

    start: Int[Array, " batch"]
    mask: Bool[Array, " batch"]
    valid: Bool[HostOrDevice, ""]
    """Whether the traced arguments passed their checks."""
    caller: str = dataclasses.field(metadata={"static": True})
    max_length: int = dataclasses.field(metadata={"static": True})
    end_tokens: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        caller: str,
        start_tokens: Lengths,
        mask: HostOrDevice | None,
        max_length: int,
        eos_id: EndTokens,
        valid: HostOrDevice = True,
    ) -> Request:
        axes = Axes(caller)
        check_sizes(caller, minimum=0, max_length=max_length)
        several = isinstance(eos_id, Sequence) or (isinstance(eos_id, np.ndarray) and eos_id.ndim)
        ends: Any = () if eos_id is None else eos_id if several else [eos_id]
        for token in ends:
            check_sizes(caller, minimum=0, eos_id=token)
        given = as_integers(axes, "start_tokens", start_tokens, "batch")
        start = given.astype(np.int32)
        if not np.can_cast(given.dtype, np.int32):
            same = (start.astype(given.dtype) == given) & ((start < 0) == (given < 0))
            valid = require(same.all(), f"{caller}: `start_tokens` must fit in int32.") & valid
        mask = jnp.ones_like(start, bool) if mask is None else as_array(mask)
        axes.check("mask", mask, "batch", jnp.bool_)
        ends = tuple(sorted(set(map(int, ends))))
        return cls(jnp.asarray(start), jnp.asarray(mask), valid, caller, max_length, ends)


class Advanced(NamedTuple):
    """What a step gave."""

    state: Any
    logits: Float[Array, "rows vocabulary"]
    valid: Bool[Array, ""]
    """Whether the logits of the live rows are free of NaN."""


def run_search[State, Result](
    search: Callable[[Step[State], State, Request, Any], tuple[Result, Array]],
    step: Step[State],
    state: State,
    request: Request,
    options: object,
) -> Result:
    """Runs `search` with its own pytree of `options`, and refuses a result that came from NaN."""
    # A plain function may close over weights that change, so only a pytree is compiled just once.
    run = _run if jax.tree_util.all_leaves([step]) else _run_compiled
    result, valid = run(search, step, state, request, options)
    message = "`step` returned NaN logits, as it does when a cache overflows."
    require(valid, f"{request.caller}: {message}")
    return result


def advance[State](
    step: Step[State],
    state: State,
    tokens: Int[Array, " rows"],
    live: Bool[Array, " rows"],
    request: Request,
) -> Advanced:
    """Calls `step` and checks what it returns. Rows that are not `live` only keep their place."""
    state, logits = step(release_caches(state, live), tokens)
    axes = Axes(request.caller, batch=tokens.shape[0])
    axes.check("the logits of `step`", logits, "batch vocabulary")
    for token in request.end_tokens:
        if token >= (size := axes["vocabulary"]):
            raise ValueError(f"{axes.caller}: `eos_id` is {token}, of only {size} logits.")
    return Advanced(state, logits, ~jnp.any(live & jnp.isnan(logits).any(1)))


def goes_on(time: Array, live: Array, request: Request) -> Bool[Array, ""]:
    """Whether to take another step. Under `vmap`, stopping together avoids copying the caches."""
    return (time < request.max_length) & (most_of_any_example(live.any().astype(jnp.int32)) > 0)


def as_ragged(tokens: Int[Array, "batch time"], lengths: Array, valid: Array) -> Ragged:
    """Drops the padding. Lengths are marked as bad unless the search was `valid`."""
    return unchecked(layouts.unpad(tokens, lengths, tokens.size), invalidate(lengths, valid))


def _run[Result, State](
    search: Callable[..., Result],
    step: Step[State],
    state: State,
    request: Request,
    options: object,
) -> Result:
    step = _with_given_shardings(step, (state, request.start))
    return with_default_typing(partial(search, step))(state, request, options)


_run_compiled = jax.jit(_run, static_argnums=0)


def _with_given_shardings[State](step: Step[State], given: tuple[State, Array]) -> Step[State]:
    """The search lets XLA choose its shardings, but `step` was written for the caller's mesh.

    Where that has Explicit axes, `step` runs under it, on arguments sharded like the `given` ones.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(given)]
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if not mesh.explicit_axes:
        return step

    def run(state: State, tokens: Array, /) -> tuple[State, Array]:
        leaves, tree = jax.tree.flatten((state, tokens))
        with jax.sharding.use_abstract_mesh(mesh):
            leaves = jax.reshard(leaves, [sharding.spec for sharding in shardings])
            results = step(*jax.tree.unflatten(tree, leaves))
        return jax.reshard(results, jax.P())

    return run
