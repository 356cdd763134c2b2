"""Data parallelism over the shards of a `Batcher`, on one host or several."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxseq.core.checks import Axes, as_array
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype, cast, compute_dtype, index_tree
from jaxseq.ragged.segments import select_rows

__all__ = ["data_mesh", "mean_over_shards", "replicate", "shard"]


def data_mesh() -> Mesh:
    """A mesh `[devices]` of every host's devices. Its `size` is the number of shards to deal."""
    return Mesh(jax.devices(), ("data",), axis_types=(AxisType.Auto,))


def shard[T](tree: T, mesh: Mesh) -> T:
    """Puts one shard of arrays `[shards, ...]` on each device. Every host passes the same."""
    _check_shards("shard", tree, mesh)
    return _place(tree, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def replicate[T](tree: T, mesh: Mesh) -> T:
    """Puts a whole copy of arrays `[...]` on each device. Every host passes the same."""
    return _place(tree, NamedSharding(mesh, PartitionSpec()))


def mean_over_shards(
    fn: Callable[[Any, Any], Any], mesh: Mesh, *, has_aux: bool = False
) -> Callable[[Any, Any], Any]:
    """Turns a sum over one shard into a mean over all of them, which can be differentiated.

    Args:
        fn: `(params, shard) -> (total, count)`: scalars such as a summed loss and its tokens.
        mesh: The devices.
        has_aux: Whether `fn` returns `(total, count), aux`, as with a batch norm's new statistics.
            The result is then the mean and the first shard's `aux`.

    Returns:
        A function of `params` and a pytree of arrays `[shards, ...]`. It divides the sum of all
        the totals by the sum of all the counts, so an empty shard has no weight.
    """

    def on_device(params: Any, shards: Any) -> tuple[jax.Array, Any]:
        # Gradients are then summed across devices here, never inside a loop of uneven length.
        results = fn(vary_like(params, shards), index_tree(shards, 0))
        sums, aux = results if has_aux else (results, None)
        dtype = accumulation_dtype(compute_dtype(None, sums))
        total, count = jax.lax.psum(vary_like(cast(sums, dtype), shards), mesh.axis_names)
        return total / jnp.where(count == 0, 1, count), jax.tree.map(of_first_shard, aux)

    def of_first_shard(leaf: jax.Array) -> jax.Array:
        own = select_rows(jax.lax.axis_index(mesh.axis_names) == 0, jnp.asarray(leaf))
        return jax.lax.psum(own, mesh.axis_names).astype(own.dtype)

    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    mapped = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole))

    def mean(params: Any, shards: Any) -> Any:
        _check_shards("mean_over_shards", shards, mesh)
        results = mapped(params, shards)
        return results if has_aux else results[0]

    return mean


def _check_shards(caller: str, tree: Any, mesh: Mesh) -> None:
    axes = Axes(caller, shards=mesh.size)
    for path, leaf in jax.tree.leaves_with_path(tree):
        axes.check(f"batch{jax.tree_util.keystr(path)}", leaf, "shards ...", None)


def _place[T](tree: T, sharding: NamedSharding) -> T:
    def place(leaf: Any) -> jax.Array:
        leaf = as_array(leaf, "jaxseq.parallel", "tree")
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, tree)
