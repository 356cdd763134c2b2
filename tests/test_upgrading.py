"""States that version 0.1.0 wrote give the outputs that it gave."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization, traverse_util

import jaxseq
from jaxseq.interop import upgrade_state
from tests.helpers import assert_close
from tests.released import models, unpack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def saved(folder):
    return serialization.msgpack_restore((folder / "modules.msgpack").read_bytes())


@pytest.fixture(scope="module")
def model(folder):
    """The NNX model, with the weights and the dropout streams of an Orbax checkpoint."""
    graph, like = nnx.split(nnx.eval_shape(lambda: models.NNXModel(nnx.Rngs(1))))
    with ocp.StandardCheckpointer() as checkpointer:
        return nnx.merge(graph, upgrade_state(checkpointer.restore(folder / "orbax"), like))


def test_nnx_modules_give_the_same_outputs(model, saved):
    assert_close(nnx.jit(models.NNXModel.__call__)(model), saved["nnx_outputs"])


def test_each_part_gets_a_dropout_stream_of_its_own(model):
    keys = jax.tree.leaves(nnx.state(model.parts, nnx.RngKey))
    assert len({jax.random.key_data(key).tobytes() for key in keys}) == len(keys) > 20


@pytest.mark.parametrize("separator", [None, ".", "/"])
def test_each_nnx_module_loads_alone_and_from_flat_names(separator, model, saved):
    for name, module in model.parts.items():
        state = nnx.state(module, nnx.Param)
        flat = traverse_util.flatten_dict(saved["nnx"]["parts"][name], sep=separator)
        assert_close(upgrade_state(flat, jax.tree.map(np.zeros_like, state)), state, 0)


def test_an_nnx_optimiser_keeps_its_moments(model, saved):
    like = nnx.state(
        nnx.eval_shape(lambda x: nnx.Optimizer(x, optax.adam(1), wrt=nnx.Param), model)
    )
    state = upgrade_state(saved["nnx_optimizer"], like)
    expected = jax.tree.map(lambda x: 0.1 * np.asarray(x), nnx.state(model, nnx.Param))
    assert_close(state["opt_state"][0]["mu"], expected)
    assert state["step"][...] == 1


def test_linen_modules_give_the_same_outputs_and_keep_their_moments(saved):
    model = models.LinenModel()
    variables = upgrade_state(saved["linen"], jax.eval_shape(model.init, jax.random.key(0)))
    assert_close(jax.jit(model.apply)(variables), saved["linen_outputs"])
    adam, _ = upgrade_state(saved["linen_optimizer"], jax.eval_shape(optax.adam(1).init, variables))
    assert_close(adam.mu, jax.tree.map(lambda x: 0.1 * np.asarray(x), variables))
    assert_close(upgrade_state(variables, variables), variables, 0)


def test_pure_weights_load_and_a_seed_still_draws_them(saved):
    drawn = jax.jit(models.pure_weights)()
    assert_close(upgrade_state(saved["pure"], jax.tree.map(np.zeros_like, drawn)), drawn, 1e-6)


def test_a_scanned_stack_keeps_raw_keys_apart():
    raw = {"key": np.arange(6, dtype=np.uint32).reshape(3, 2), "count": np.array([4, 5, 6])}
    state = upgrade_state({"rngs": raw}, {"rngs": raw, "mlp": {"rngs": raw}})
    keys = np.concatenate([state["rngs"]["key"], state["mlp"]["rngs"]["key"]])
    assert (len(np.unique(keys, axis=0)), state["mlp"]["rngs"]["count"].tolist()) == (6, [4, 5, 6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights.extra": np.ones(4)}, "no place for `weights.extra`"),
        ({"weights.end": None}, "nothing for `end`"),
        ({"weights.end": np.ones(3)}, r"`weights.end` is \(3,\), but `end` must be \(4,\)"),
        ({"end": np.ones(4)}, "`end` and `weights.end` both fit `end`"),
    ],
)
def test_what_has_no_place_is_named(changes, message, saved):
    flat = traverse_util.flatten_dict(saved["nnx"]["parts"]["CRF"], sep=".")
    with pytest.raises(ValueError, match=message):
        upgrade_state(flat | changes, nnx.state(jaxseq.nn.CRF(4)))
