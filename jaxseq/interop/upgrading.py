"""Moves arrays that jaxseq 0.1.0 saved to the paths that today's modules have.

| Holder | Saved | Today |
| --- | --- | --- |
| NNX | `weights.layers.0.expand.bias` | `layers.0.mlp.up.bias` |
| Linen | `layers.0.expand.bias`, as one key | `layers_0.mlp.up.bias` |
| Pure weights | `layers.0.expand.bias` | `layers.0.mlp.up.bias` |
"""

import re
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

_CELL = r"(layers\.\d+\.\d+\.)?((input|recurrent|projection)_kernel|(candidate_)?bias)"
_LAYER = r"((en|de)coder\.)?(layers\.\d+\.)?"
_PART = r"((cross_)?attention\.)?(query|key|value|output)|expand|contract|(\w+_)?norm"
_WEIGHT = rf"{_CELL}|transitions|start|end|{_LAYER}({_PART})\.(kernel|bias|scale)"
_OLD_WEIGHT = re.compile(rf"(?P<owner>(.*?\.)??)(weights\.)?(?P<weight>{_WEIGHT})")
_INSIDE_A_TRANSFORMER = re.compile(rf"{_LAYER}((cross_)?attention\.|mlp\.)?rngs\.(key|count)")
_MOST_NAMES = 8


def upgrade_state[Tree](saved: Any, like: Tree) -> Tree:
    """Returns `like` filled with the arrays `[...]` of `saved`, which jaxseq 0.1.0 wrote.

    Arrays that are at today's paths already, such as those of your own layers, stay where they are.

    Args:
        saved: An NNX state, Linen variables, pure weights, or an optimiser state that mirrors one
            of those. It may be nested dicts and lists, as Orbax and msgpack give them back, or one
            dict whose keys are paths joined by `.` or `/`.
        like: The same thing for the same model, built today. Shapes will do in place of arrays.

    Raises:
        ValueError: It names the arrays that have no place, are missing, or have another shape.
    """
    arrays = {name: _unwrap(leaf) for name, leaf in _by_name(saved).items()}
    targets = _by_name(like)
    sources: dict[str, str] = {}
    for name in arrays:
        place = next(filter(targets.__contains__, _places(name)), None)
        if place is not None and sources.setdefault(place, name) != name:
            raise ValueError(f"upgrade_state: `{sources[place]}` and `{name}` both fit `{place}`.")
    streams = {
        place: stream
        for place in targets
        if place not in sources and (stream := _shared_stream(place, arrays)) is not None
    }
    sources |= streams
    used = set(sources.values())
    _refuse(
        ("`like` has no place for", [name for name in arrays if name not in used]),
        ("`saved` has nothing for", [place for place in targets if place not in sources]),
    )

    def fill(place: str, target: Any) -> Any:
        array, wanted = arrays[sources[place]], _unwrap(target)
        if place.endswith("rngs.key") or _is_key(wanted):
            array = _as_key(array, wanted, place if place in streams else None)
        if jnp.shape(array) != jnp.shape(wanted):
            raise ValueError(
                f"upgrade_state: `{sources[place]}` is {jnp.shape(array)}, but `{place}` must be "
                f"{jnp.shape(wanted)}."
            )
        if isinstance(wanted, jax.Array | jax.ShapeDtypeStruct):
            is_spread = isinstance(wanted, jax.Array) and len(wanted.sharding.device_set) > 1
            array = jax.device_put(array, wanted.sharding if is_spread else None)
        return jax.tree.map(lambda _: array, target)

    filled = [fill(place, target) for place, target in targets.items()]
    return jax.tree.unflatten(jax.tree.structure(like, _is_variable), filled)


def _places(name: str) -> Iterator[str]:
    """Where a saved array may belong. Its own path comes first, since it may be the user's."""
    # Orbax stores an NNX variable as a dict with the one key `value`.
    for path in name, name.removesuffix(".value"):
        yield path
        if old := _OLD_WEIGHT.fullmatch(path):
            weight = old["weight"].replace("expand.", "mlp.up.").replace("contract.", "mlp.down.")
            yield old["owner"] + weight
            yield old["owner"] + re.sub(r"\.(?=\d)", "_", weight)


def _shared_stream(place: str, saved: Collection[str]) -> str | None:
    """A Transformer had one stream of dropout keys, and now each of its parts has its own."""
    words = place.split(".")
    for depth in reversed(range(len(words) - 2)):
        name = ".".join([*words[:depth], *words[-2:]])
        if _INSIDE_A_TRANSFORMER.fullmatch(".".join(words[depth:])):
            for found in filter(saved.__contains__, (name, f"{name}.value")):
                return found
    return None


def _as_key(saved: Any, wanted: Any, branch: str | None) -> jax.Array:
    """A key, typed or raw as `wanted` is. Each `branch` of one saved key gets another."""
    key = saved if _is_key(saved) else jax.random.wrap_key_data(jnp.asarray(saved))
    if branch is not None:  # A stack of layers under `nnx.scan` has an array of keys.
        number = jnp.uint32(zlib.crc32(branch.encode()))
        key = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), number).reshape(key.shape)
    return key if _is_key(wanted) else jax.random.key_data(key)


def _by_name(tree: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, _is_variable):
        # Flax's `flatten_dict` gives keys that are whole paths, as tuples.
        keys = [getattr(entry, "key", None) for entry in path]
        words = [
            ".".join(map(str, key))
            if isinstance(key, tuple)
            else jax.tree_util.keystr((entry,), simple=True)
            for entry, key in zip(path, keys, strict=True)
        ]
        if (name := ".".join(words).replace("/", ".")) in named:
            raise ValueError(f"upgrade_state: two arrays have the path `{name}`.")
        named[name] = leaf
    return named


def _refuse(*problems: tuple[str, list[str]]) -> None:
    causes = [
        f"{cause} {', '.join(f'`{name}`' for name in names[:_MOST_NAMES])}"
        + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")
        for cause, names in problems
        if names
    ]
    if causes:
        raise ValueError(f"upgrade_state: {'; '.join(causes)}.")


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _unwrap(leaf: Any) -> Any:
    return jax.tree.leaves(leaf)[0] if _is_variable(leaf) else leaf


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
