"""Stacks as modules made of cells: swapping, freezing and partitioning them by Flax's means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, PartitionSpec

import jaxseq
from tests.helpers import assert_close, normal, ragged, run_onnx, score

X = ragged(0, [3, 0, 2], 4, spare=1)


def by_hand(layers, start):
    """Steps callables `(state, x)` along each sequence alone. Returns the outputs, end to end."""
    sequences = [x for x in X.to_list() if len(x)]
    for cells in layers:
        sequences = [
            jnp.concatenate([along(cell, start, x, way) for way, cell in enumerate(cells)], axis=1)
            for x in sequences
        ]
    return jnp.concatenate(sequences)


def along(cell, start, x, reverse):
    state = start(cell, (1, x.shape[1]))
    ys = {}
    for time in sorted(range(len(x)), reverse=bool(reverse)):
        state, ys[time] = cell(state, x[time : time + 1])
    return jnp.concatenate([ys[time] for time in range(len(x))])


def nnx_start(cell, shape):
    return cell.initialize_carry(shape, nnx.Rngs(0))


class Halved(jaxseq.nn.GRUCell):
    def __call__(self, state, x):
        state, y = super().__call__(state, x)
        return state, y / 2


class Noisy(jaxseq.nn.GRUCell):
    def __init__(self):
        super().__init__(4, 3, rngs=nnx.Rngs(1))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(2))

    def __call__(self, state, x):
        return super().__call__(state, self.dropout(x))


def gru(**options):
    return jaxseq.nn.GRU(4, 3, **options, rngs=nnx.Rngs(0))


@pytest.mark.quick
def test_swapped_cells_of_any_kind_are_run_and_trained():
    model = gru(num_layers=2, bidirectional=True)
    model.layers[0][1] = nnx.LSTMCell(4, 3, rngs=nnx.Rngs(1))
    model.layers[1][0] = Halved(6, 2, rngs=nnx.Rngs(2))
    ours = jax.jit(jax.value_and_grad(lambda model: score(model(X)[0])))(model)
    theirs = jax.jit(jax.value_and_grad(lambda model: score(by_hand(model.layers, nnx_start))))
    assert_close(ours, theirs(model))
    # States that differ cannot be stacked, and come as a list.
    _, state = jax.eval_shape(lambda: model(X, initial_state=model(X)[1]))
    assert jax.tree.map(jnp.shape, state) == [(3, 3), ((3, 3), (3, 3)), (3, 2), (3, 3)]
    with pytest.raises(ValueError, match=r"`initial_state` of `layers\[0\]\[1\]` must be like"):
        model(X, initial_state=jnp.zeros((4, 3, 3)))


def test_a_swapped_cell_streams_and_exports():
    model, x = gru(num_layers=2), normal(0, 2, 4, 4)
    model.layers[0][0] = nnx.GRUCell(4, 3, rngs=nnx.Rngs(1))
    whole = model(x)
    _, state = model(x, [2, 2])
    y, final = model(np.roll(x, -2, 1), [2, 2], initial_state=state)
    assert_close((y[:, :2], final), (whole[0][:, 2:], whole[1]))
    assert_close(run_onnx(jaxseq.onnx.export(model, x))(x), whole)


@pytest.mark.parametrize(
    "cell",
    [
        Halved(4, 3, rngs=nnx.Rngs(1)),
        nnx.GRUCell(4, 3, rngs=nnx.Rngs(1)),
        jaxseq.nn.GRUCell(4, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(1)),
    ],
    ids=["subclass", "flax", "dtype"],
)
def test_pure_weights_refuse_a_cell_that_they_cannot_describe(cell):
    model = gru()
    params, model.layers[0][0] = model.params, cell
    for use in (lambda m: m.params, lambda m: m.assign(params), jaxseq.interop.state_dict):
        with pytest.raises(TypeError, match=rf"`layers\[0\]\[0\]` is a {type(cell).__name__}"):
            use(model)


def test_a_cell_with_dropout_runs_only_when_deterministic():
    model, plain = gru(), gru()
    model.layers[0][0] = Noisy()
    plain.layers[0][0].assign(model.layers[0][0].params)
    with pytest.raises(ValueError, match=r"`layers\[0\]\[0\]`, a Noisy, changes its variables"):
        model(X, rngs=nnx.Rngs(0))
    assert_close(model(X, deterministic=True), plain(X))
    model.eval()
    assert_close(jax.jit(lambda model: model(X))(model), plain(X))
    with pytest.raises(ValueError, match="a Noisy"):
        model(X, deterministic=False)


def test_a_random_initial_state_must_be_passed():
    class Random(jaxseq.nn.GRUCell):
        def initialize_carry(self, input_shape, rngs):
            return jax.random.normal(rngs(), (input_shape[0], 3))

    model = gru()
    model.layers[0][0] = Random(4, 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="starts from a random state"):
        model(X)
    assert jax.eval_shape(lambda: model(X, initial_state=jnp.ones((1, 3, 3))))[1].shape == (1, 3, 3)


def test_weights_can_be_frozen_and_assigned():
    model = gru(num_layers=2)
    model.layers[0][0].bias = nnx.Variable(model.layers[0][0].bias[...])
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 7
    doubled = jax.tree.map(lambda x: 2 * x, model.params)
    model.assign(doubled)
    assert_close(model.params, doubled, 0)
    with pytest.raises(ValueError, match="must have the shapes"):
        model.assign(jax.tree.map(lambda x: x[:1], doubled))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partitioned_initializers_keep_their_metadata(axis_type):
    init, spec, x = nnx.initializers.lecun_normal(), (None, "model"), normal(0, 2, 3, 4)
    plain = jaxseq.nn.LSTM(4, 2, kernel_init=init, rngs=nnx.Rngs(0))
    expected, params = jax.device_get((plain(x), plain.params))
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices()[:2])):
        model = jaxseq.nn.LSTM(
            4, 2, kernel_init=nnx.with_partitioning(init, spec), rngs=nnx.Rngs(0)
        )
        assert_close(model(x), expected)
        model.assign(params)
        kernel = model.layers[0][0].input_kernel
        assert kernel.out_sharding == spec and kernel[...].sharding.spec == PartitionSpec(*spec)
        assert_close(model(x), expected)


def test_linen_keeps_partitioned_variables_in_their_boxes():
    init, spec = linen.initializers.lecun_normal(), (None, "model")
    boxed, plain = (
        jaxseq.linen.GRU(3, kernel_init=x) for x in (linen.with_partitioning(init, spec), init)
    )
    variables = boxed.init(jax.random.key(0), X)
    specs = linen.get_partition_spec(variables)["params"]["layers_0_0"]
    assert (specs["input_kernel"], specs["bias"]) == (PartitionSpec(*spec), PartitionSpec())
    assert_close(boxed.apply(variables, X), plain.init_with_output(jax.random.key(0), X)[0], 0)


@pytest.mark.quick
def test_linen_runs_the_cells_that_it_is_given():
    def make_cell(depth, way):
        return linen.OptimizedLSTMCell(2) if (depth, way) == (0, 1) else None

    model = jaxseq.linen.GRU(3, num_layers=2, bidirectional=True, make_cell=make_cell)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    assert variables["params"]["layers_1_0"]["input_kernel"].shape == (5, 9)

    def theirs(variables):
        layers = model.bind(variables).layers
        return score(by_hand(layers, lambda c, shape: c.initialize_carry(jax.random.key(0), shape)))

    ours = jax.jit(jax.value_and_grad(lambda variables: score(model.apply(variables, X)[0])))
    assert_close(ours(variables), jax.jit(jax.value_and_grad(theirs))(variables))


def test_linen_refuses_a_cell_that_draws_keys():
    class Dropping(jaxseq.linen.GRUCell):
        deterministic: bool = False

        @linen.compact
        def __call__(self, state, x):
            return super().__call__(state, linen.Dropout(0.5)(x, self.deterministic))

    model = jaxseq.linen.GRU(3, make_cell=lambda *_: Dropping(3))
    y, variables = model.init_with_output(jax.random.key(0), X, deterministic=True)
    assert_close(y, jaxseq.linen.GRU(3).apply(variables, X))
    with pytest.raises(ValueError, match=r"`layers\[0\]\[0\]`, a Dropping, asks for a random key"):
        model.apply(variables, X, rngs={"dropout": jax.random.key(0)})


def test_a_misspelt_option_names_itself():
    for build in (lambda: gru(num_layer=2), lambda: gru()(X, num_layer=2)):
        with pytest.raises(TypeError, match="unexpected keyword argument 'num_layer'"):
            build()
