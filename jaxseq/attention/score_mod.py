"""Runs a user's `score_mod`, which is written for one score, on whole tiles.

Each value has four leading axes, `[tiles, heads, queries, keys]`, with size 1 for those that it
does not depend on. A lookup by the distance between query and key is constant along each diagonal
of a tile, so it is made once for each diagonal. Its gradient is then summed along the diagonals
before it is scattered into the table, which is far faster and more accurate.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.checks import is_traced
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.core.program import Literal, Operand, Program, Step, read, trace
from jaxseq.ragged.segments import arange, select_rows

type ScoreMod = Callable[[Array, Array, Array, Array], Array]
"""`(score, head, query_position, key_position) -> score`, on scalars.

It returns minus infinity to hide a key."""

_SCORE, _HEAD, _QUERY, _KEY = range(4)
_LOOKUPS = {"gather", "dynamic_slice"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# The derivatives of these do not depend on their inputs, and they work in any precision.
_LINEAR = _LOOKUPS | {"add", "sub", "neg", "select_n", "convert_element_type"}
_LINEAR |= {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "transpose"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedScoreMod:
    """A `ScoreMod` as a pytree: its program, and the arrays it closes over by variable number."""

    weights: dict[int, Array]
    program: Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, caller: str, fn: ScoreMod, dtype: jnp.dtype, inputs: object) -> TracedScoreMod:
        """Traces `fn` for tokens of `dtype`. Under `shard_map`, its arguments vary as `inputs`."""
        if not callable(fn):
            raise TypeError(f"{caller}: `score_mod` must be a function, got {type(fn).__name__}.")

        def checked(*args: Array) -> Array:
            score = fn(*args)
            scalar = isinstance(score, int | float) or getattr(score, "shape", None) == ()
            if not scalar or jnp.asarray(score).dtype == bool:
                got = jax.tree.map(lambda x: jax.typeof(x).str_short(), score)
                raise TypeError(
                    f"{caller}: `score_mod` is given scalars and must return one score, got {got}. "
                    "To hide a key, return `jnp.where(keep, score, -jnp.inf)`."
                )
            return jnp.asarray(score, args[0].dtype)

        dtypes = accumulation_dtype(dtype), jnp.int32, jnp.int32, jnp.int32
        args = vary_like([jnp.zeros((), x) for x in dtypes], inputs)
        program, weights = trace(checked, *args)
        return cls(weights, program)

    def prepare(self) -> TracedScoreMod:
        """Runs the steps that need only the weights, so that no tile repeats them.

        The new weights are at least float32, in which their gradients are then summed.
        """
        values, steps = dict(self.weights), []
        for step in self.program.steps:
            if all(isinstance(x, Literal) or x in values for x in step.inputs):
                results = step(*(read(values, x) for x in step.inputs))
                values.update(zip(step.outputs, results, strict=True))
            else:
                steps.append(step)
        used = {x for step in steps for x in step.inputs} | set(self.program.outputs)
        weights = {number: _widen(x) for number, x in values.items() if number in used}
        return TracedScoreMod(weights, dataclasses.replace(self.program, steps=tuple(steps)))

    @jax.jit
    def __call__(
        self,
        scores: Float[Array, "tiles heads queries keys"],
        first_query: Int[Array, " tiles"],
        first_key: Int[Array, " tiles"],
        visible: Bool[Array, "#tiles #heads #queries #keys"] | None = None,
    ) -> Float[Array, "tiles heads queries keys"]:
        """Modifies tiles whose corners lie at these positions. Call `prepare` first.

        If `visible` is given, other scores come out as anything, and add nothing to any gradient,
        even where the function or its derivative is NaN.
        """
        _, heads, queries, keys = scores.shape
        first_query, first_key = first_query[:, None, None, None], first_key[:, None, None, None]
        shared = {number: x[None, None, None, None] for number, x in self.weights.items()}
        shared[_HEAD] = arange(heads)[None, :, None, None]
        if visible is not None:
            visible = jnp.broadcast_to(visible, scores.shape)
            scores = jnp.where(visible, scores, lax.stop_gradient(scores))
        learnt = tuple(number for number, x in self.weights.items() if _is_float(x))
        # JAX cannot prove the bounds of the slices in `_from_diagonals` for symbolic sizes.
        plan = _plan(self.program, learnt, use_diagonals=not is_traced(queries, keys))

        def run(steps: Sequence[Step], values: dict[int, Array], visible: Array | None) -> None:
            for step in steps:
                guard = visible if step.outputs[0] in plan.learnt else None
                results = _run_step(self.program, step, values, guard)
                values.update(zip(step.outputs, results, strict=True))

        values = shared | {
            _SCORE: scores,
            _QUERY: first_query + arange(queries)[None, None, :, None],
            _KEY: first_key + arange(keys)[None, None, None, :],
        }
        if plan.by_diagonal:
            # One pair of positions stands for each diagonal: the first query, and some key.
            offsets = arange(queries + keys - 1)[None, None, None, :] - (queries - 1)
            diagonals = shared | {_QUERY: first_query, _KEY: first_key + offsets}
            run(plan.by_diagonal, diagonals, None if visible is None else _by_diagonal(visible))
            values |= {x: _from_diagonals(diagonals[x], queries, keys) for x in plan.spread}
        run(plan.by_score, values, visible)
        result = read(values, self.program.outputs[0])
        return jnp.broadcast_to(result, scores.shape).astype(scores.dtype)


class _Plan(NamedTuple):
    """Which steps run once for each diagonal, and which for each score."""

    by_diagonal: list[Step]
    spread: set[int]
    """The results of `by_diagonal` that `by_score` needs."""
    by_score: list[Step]
    learnt: set[int]
    """The variables that pass a gradient on to the weights."""


@functools.lru_cache(maxsize=256)
def _plan(program: Program, weights: tuple[int, ...], use_diagonals: bool) -> _Plan:
    learnt, positional, looked_up = set(weights), {_QUERY, _KEY}, set[int]()
    # How much a variable grows when both positions move on by one, or `None` if that varies.
    drifts: dict[Operand, int | None] = {_SCORE: None, _QUERY: 1, _KEY: 1}
    for step in program.steps:
        drift = _drift(program, step, [drifts.get(x, 0) for x in step.inputs])
        drifts |= dict.fromkeys(step.outputs, drift)
        if use_diagonals and positional.intersection(step.inputs):
            positional.update(step.outputs)
            if drift == 0 and (step.primitive.name in _LOOKUPS or looked_up & set(step.inputs)):
                looked_up.update(step.outputs)
        if learnt.intersection(step.inputs):
            learnt.update(step.outputs)
    by_score, spread = _steps_for(program, set(program.outputs), looked_up)
    return _Plan(_steps_for(program, set(spread), set())[0], spread, by_score, learnt)


def _drift(program: Program, step: Step, drifts: list[int | None]) -> int | None:
    known = [x for x in drifts if x is not None]
    if len(known) < len(drifts):
        return None
    name, dtype = step.primitive.name, program.types[step.outputs[0]].dtype
    if not any(known) or (name in _COMPARISONS and known[0] == known[1]):
        return 0
    if dtype not in (jnp.int32, jnp.int64):
        return None
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}.get(name)
    return None if signs is None else sum(sign * x for sign, x in zip(signs, known, strict=True))


def _steps_for(
    program: Program, wanted: set[Operand], given: set[int]
) -> tuple[list[Step], set[int]]:
    """The steps that lead to `wanted`, and which of the `given` variables they start from."""
    steps = []
    for step in reversed(program.steps):
        if wanted.intersection(step.outputs) - given:
            wanted = wanted.union(step.inputs)
            steps.append(step)
    return steps[::-1], given & wanted


def _run_step(
    program: Program, step: Step, values: dict[int, Array], visible: Array | None
) -> list[Array]:
    """Maps a step over the four leading axes."""
    inputs = [
        read(values, x)[None, None, None, None] if isinstance(x, Literal) else values[x]
        for x in step.inputs
    ]
    leading = jnp.broadcast_shapes(*(x.shape[:4] for x in inputs))
    size = math.prod(program.types[step.outputs[0]].shape)
    for i, (operand, x) in enumerate(zip(step.inputs, inputs, strict=True)):
        if not _is_float(x):
            continue
        dtype = program.type_of(operand).dtype
        if step.primitive.name in _LINEAR:
            dtype = accumulation_dtype(dtype)
        elif visible is not None and not isinstance(operand, Literal):
            # A hidden score has a zero cotangent, but zero times a NaN derivative is still NaN.
            # So its inputs are replaced, before any sum over scores. Tables are not broadcast.
            if math.prod(x.shape[4:]) <= size:
                x = jnp.broadcast_to(x, (*leading, *x.shape[4:]))
            axes = [axis for axis in range(4) if x.shape[axis] == 1]
            x = select_rows(visible.any(axes, keepdims=True), x, 1)
        inputs[i] = x.astype(dtype)
    shared = [[axis for axis in range(4) if x.shape[axis] == 1] for x in inputs]
    mapped: Callable[..., Sequence[Array]] = step
    for axis in reversed(range(4)):
        if leading[axis] != 1:
            mapped = jax.vmap(mapped, [None if axis in axes else 0 for axes in shared])
    results = mapped(*map(jnp.squeeze, inputs, shared, strict=True))
    absent = [axis for axis in range(4) if leading[axis] == 1]
    return [_widen(jnp.expand_dims(y, absent)) for y in results]


def _from_diagonals(diagonals: Array, queries: int, keys: int) -> Array:
    """`[tiles, heads, 1, queries + keys - 1, ...]` to `[tiles, heads, queries, keys, ...]`.

    Reading equal rows as if they were one entry shorter shifts each by one against the last.
    """
    outer, count, inner = diagonals.shape[:2], diagonals.shape[3], diagonals.shape[4:]
    row = jnp.concatenate([diagonals, diagonals[:, :, :, :1]], axis=3)
    rows = jnp.broadcast_to(row, (*outer, queries, count + 1, *inner))
    flat = rows.reshape(*outer, queries * (count + 1), *inner)
    shifted = lax.slice_in_dim(flat, 0, queries * count, axis=2)
    return lax.slice_in_dim(
        shifted.reshape(*outer, queries, count, *inner), queries - 1, count, 1, 3
    )


def _by_diagonal(visible: Array) -> Array:
    """Whether any score on each diagonal is visible."""
    tiles, heads, queries, keys = visible.shape
    like = vary_like(jnp.zeros((tiles, heads, 1, queries + keys - 1), jnp.float32), visible)
    count = jax.linear_transpose(lambda x: _from_diagonals(x, queries, keys), like)
    return count(visible.astype(jnp.float32))[0] > 0


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _widen(x: Array) -> Array:
    return jnp.asarray(x, accumulation_dtype(x.dtype) if _is_float(x) else None)
