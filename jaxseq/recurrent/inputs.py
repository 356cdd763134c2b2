"""What the back ends of a recurrence and of a linear scan are given."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxseq.core.loops import vary_like
from jaxseq.ragged.segments import Segments, arange, peek_rows, select_rows

type State = PyTree[Array]
"""What a cell carries from token to token: arrays with a row for each sequence."""

type Rows = PyTree[Array]
"""Arrays with a row for each token."""

type Results = tuple[tuple[Rows, State], ...]
"""The outputs and the final states of each direction."""


class StagedCell(Protocol):
    """A pytree of weights whose step is `activate(state, mix(state, project(x)))`, row by row."""

    def project(self, x: Rows) -> Rows:
        """The work that needs no state, which is done for many steps at once."""

    def mix(self, state: State, projected: Rows) -> Rows:
        """Returns the gates, which may be saved for the backward pass. Affine in both arguments."""

    def activate(self, state: State, gates: Rows) -> tuple[State, Rows]:
        """Returns `(state, output)`. The backward pass runs this again."""

    @property
    def state_kernels(self) -> list[Array]:
        """The matrices that `mix` multiplies by."""

    def with_state_kernels(self, kernels: list[Any]) -> StagedCell:
        """Replaces those with a `StepKernel` for each."""


class StepKernel(NamedTuple):
    """A kernel as a back end has stored it for its steps, perhaps with spare columns."""

    matrix: Array
    transposed: bool = False
    on_left: bool = False
    """Whether to make it the left operand, and compute `(kernel.T @ x.T).T`."""


type Dot = Callable[[Array, Array], Array]


def multiply(dot: Dot, x: Array, kernel: Array | StepKernel, width: int) -> Array:
    """The first `width` columns of `dot(x, kernel)`."""
    matrix, transposed, on_left = kernel if isinstance(kernel, StepKernel) else StepKernel(kernel)
    if on_left:
        return (_on_left if transposed else _on_left_going_back)(dot, x, matrix)
    # XLA folds a transpose into the product that reads it, and into that product's gradient.
    return dot(x, matrix.T if transposed else matrix)[:, :width]


def _on_left(dot: Dot, x: Array, matrix: Array) -> Array:
    """`x @ matrix.T`. Without the barriers, XLA would swap the operands back."""
    return lax.optimization_barrier(dot(matrix, lax.optimization_barrier(x.T))).T


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_left_going_back(dot: Dot, x: Array, kernel: Array) -> Array:
    """`x @ kernel`, for a backward step, which wants only the gradient of `x`.

    JAX's own rule puts the cotangent on the left. XLA undoes that, but not under `vmap`.
    """
    return dot(x, kernel)


_on_left_going_back.defvjp(
    lambda dot, x, kernel: (dot(x, kernel), (x, kernel)),
    lambda dot, saved, d_y: (_on_left(dot, d_y, saved[1]).astype(saved[0].dtype), None),
)


class Direction(NamedTuple):
    """A cell, and the order in which it reads each sequence."""

    cell: StagedCell
    initial: State
    route: Int[Array, " rows"]
    """The row of the input and output to use for each row visited: itself, or its mirror image."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One layer's work, with a cell and its initial states for each direction."""

    cells: tuple[StagedCell, ...]
    initial: tuple[State, ...]
    x: Rows
    segments: Segments
    reverse: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    equal_lengths: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether all sequences are known to have the same length."""
    max_length: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def batch(self) -> int:
        return self.segments.lengths.shape[0]

    @property
    def rows(self) -> int:
        return self.segments.ids.shape[0]

    @property
    def directions(self) -> list[Direction]:
        routes = [self.segments.mirrored if r else arange(self.rows) for r in self.reverse]
        return list(
            map(Direction, self.cells, self.initial, vary_like(routes, self.segments), strict=True)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearScan:
    """`h[t] = a[t] * h[t - 1] + b[t]`, in one dtype. Spare rows may lie between the sequences."""

    a: Array
    """A row for each row of `b`, or a single row for all."""
    b: Array
    initial: Array
    segments: Segments
    reverse: bool = dataclasses.field(metadata={"static": True})


type LinearResults = tuple[Array, Array]
"""Every token's `h`, and each sequence's final one."""


def advance(cell: StagedCell, state: State, projected: Rows) -> tuple[State, Rows, Rows]:
    """Returns the next state, the output and the gates."""
    gates = cell.mix(state, projected)
    return *cell.activate(state, gates), gates


def peek_trees[T](tree: T, rows: Array) -> T:
    """`peek_rows` on every leaf."""
    return jax.tree.map(lambda leaf: peek_rows(leaf, rows), tree)


def select_trees[T](keep: Array, chosen: T, otherwise: T) -> T:
    """`select_rows` on every pair of leaves."""
    return jax.tree.map(partial(select_rows, keep), chosen, otherwise)


def describe(tree: Any) -> Any:
    """Replaces each array with a string of its dtype and shape."""
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def alike(*trees: Any) -> bool:
    """Whether all of `trees` have the same structure, shapes and dtypes."""
    first, *others = (jax.tree.flatten(describe(tree)) for tree in trees)
    return all(other == first for other in others)
