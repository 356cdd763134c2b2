"""The contract of `docs/contract.md`, for every layer, operation, input form and back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxseq
from tests.contract.cases import INTEGER_CASES, WIDTH
from tests.contract.harness import (
    TIME,
    Inputs,
    compiled,
    differentiated,
    inputs,
    loss_function,
    to_form,
)
from tests.helpers import assert_close, assert_zero, live_mask


def variants(case):
    """Pairs of a form and an implementation, which between them cover all of each."""
    if not case.is_layer:
        return [("ragged", "auto")]
    return [
        ("ragged", "auto"),
        ("padded", "narrow"),
        ("packed", "wide"),
        ("time_major", "reference"),
    ]


def stack(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def test_each_sequence_behaves_as_if_alone(case, params):
    given = inputs()
    wider = jax.tree.map(
        lambda x: np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=np.inf), given.xs
    )
    run_alone = compiled(case, "ragged", "reference")
    alone = [
        run_alone(params, jax.tree.map(lambda x, i=i: x[i : i + 1], Inputs(wider, given.lengths)))
        for i in range(5)
    ]
    for variant in variants(case):
        together = compiled(case, *variant)(params, given)
        for index, single in enumerate(alone):
            assert_close(together.of_sequences(index), single.of_sequences(0), 1e-4)
        assert_close(
            together.d_params, jax.tree.map(lambda *d: sum(d), *(x.d_params for x in alone)), 1e-4
        )


def test_padding_is_inert(case, params):
    for variant in variants(case):
        run = compiled(case, *variant)
        clean, given = run(params, inputs(fill=0.0)), inputs()
        assert_close(run(params, given), clean, 1e-6)
        assert_close(run(params, inputs(fill=np.inf)), clean, 1e-6)
        assert_zero(clean.spare)
        for d_x, lengths in zip(clean.d_xs, given.lengths, strict=True):
            assert_zero(np.asarray(d_x)[~live_mask(lengths, TIME)])
        if case.is_layer:
            assert_zero(
                [
                    np.asarray(y)[~live_mask(given.lengths[0], y.shape[1])]
                    for y in jax.tree.leaves(clean.per_token)
                ]
            )


def test_nan_stays_in_its_sequence(case, params):
    for variant in variants(case):
        run, spoiled = compiled(case, *variant), inputs()
        for x in spoiled.xs:
            x[[0, 3]] = np.nan
        others = np.array([1, 2, 4])
        assert_close(
            run(params, spoiled).of_sequences(others),
            run(params, inputs()).of_sequences(others),
            1e-6,
        )


def test_a_batch_of_empty_sequences_gives_zeros(case, params):
    for variant in variants(case):
        assert_zero(compiled(case, *variant)(params, inputs([0] * 5, [0] * 5)))


@pytest.mark.parametrize(("batch", "time"), [(0, 3), (2, 0)])
def test_zero_sizes_are_ordinary(case, params, batch, time):
    given = inputs([0] * batch, [0] * batch, time)
    for variant in variants(case)[:3]:
        result = compiled(case, *variant)(params, given)
        assert_zero(result)
        assert all(leaf.shape[0] == batch for leaf in jax.tree.leaves(result[:2]))
        assert [d_x.shape for d_x in result.d_xs] == [(batch, time, WIDTH)] * 2


def test_vmap_over_no_examples(case, params):
    none = jax.tree.map(lambda x: x[None][:0], inputs())

    def total(params):
        return jax.vmap(loss_function(case), (None, 0, 0))(params, *none)[0].sum()

    value, gradients = jax.jit(jax.value_and_grad(total))(params)
    assert_zero((value, gradients))


@pytest.mark.parametrize("wrong", [-1, TIME + 1])
def test_bad_traced_lengths_give_nan(case, params, wrong):
    for variant in variants(case):
        for side in range(1 + case.uses_second):
            given = inputs(fill=0.0)
            given.lengths[side][2] = wrong
            result = compiled(case, *variant)(params, given)
            assert all(np.isnan(leaf[0]).any() for leaf in floats(result[:2]))
            if case not in INTEGER_CASES:
                assert any(np.isnan(d_x).any() for d_x in result.d_xs)
                assert not floats(params) or any(np.isnan(d).any() for d in floats(result.d_params))


def test_one_compile_serves_all_lengths(case, params):
    traces = []

    @jax.jit
    def run(given):
        traces.append(given)
        return compiled(case)(params, given)

    assert run.trace(inputs()).jaxpr is run.trace(inputs([1, 1, 7, 7, 0], [3, 0, 0, 1, 6])).jaxpr
    assert len(traces) == 1


def test_wrong_shapes_and_dtypes_raise(case, params):
    if not case.is_layer:
        with pytest.raises((TypeError, AttributeError), match=r"Ragged|map|values|lengths"):
            case.apply(params, *[to_form("padded", jnp.ones((2, 3, WIDTH)), np.array([1, 2]))] * 2)
        return
    run, (xs, lengths) = loss_function(case, "padded"), inputs()
    for wrong in (
        np.ones(1, np.int32),
        lengths[0][:, None],
        lengths[0] * 1.0,
        -lengths[0],
        lengths[0] + 1,
    ):
        with pytest.raises((ValueError, TypeError), match=r"lengths|batch"):
            jax.eval_shape(lambda n=wrong: run(params, xs, (n, lengths[1])))
    if not case.name.startswith(("custom", "linear_scan", "dot_product", "ctc")):  # Any width fits.
        for wrong in (xs[0][..., :1], xs[0][0], xs[0][..., None], np.ones(xs[0].shape, np.int32)):
            with pytest.raises((ValueError, TypeError), match="must be"):
                jax.eval_shape(lambda x=wrong: run(params, (x, xs[1]), lengths))


def test_per_example_gradients_with_mapped_lengths(case, params):
    examples = inputs(), inputs([0] * 5, [0] * 5), inputs([2, 7, 7, 7, 6], [1, 0, 7, 7, 2], seed=5)
    mapped = jax.jit(jax.vmap(compiled(case), (None, 0)))(params, stack(*examples))
    assert_close(mapped, stack(*(compiled(case)(params, given) for given in examples)), 1e-4)


def test_remat_and_scan_inside_shard_map(case, params):
    mesh = jaxseq.parallel.data_mesh()
    examples = [inputs([i, 7, 0, 2, 1], seed=i) for i in range(mesh.size)] + [
        inputs([0] * 5, [0] * 5)
    ]
    examples = examples[1:] if mesh.size > 1 else examples
    loss = jax.checkpoint(lambda params, given: loss_function(case)(params, *given)[0])

    def on_device(params, shards):
        return jax.lax.psum(jax.lax.map(lambda given: loss(params, given), shards).sum(), "data")

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
    total = jax.shard_map(on_device, mesh=mesh, **specs)
    gradients = jax.jit(jax.grad(lambda *a: total(a[0], Inputs(*a[1:])), (0, 1)))(
        params, *stack(*examples)
    )
    singles = stack(*(compiled(case)(params, given) for given in examples))
    assert_close(
        gradients, (jax.tree.map(lambda d: d.sum(0), singles.d_params), singles.d_xs), 1e-4
    )


def test_forward_mode_and_second_derivatives(case, params):
    """In float64, against finite differences of the value and of the gradient."""
    with jax.enable_x64():
        (xs, lengths), step = inputs(fill=0.0), 1e-6
        point = jax.tree.map(lambda x: np.asarray(x, np.float64), (params, xs))
        direction = jax.tree.map(lambda x: np.cos(np.arange(x.size)).reshape(x.shape), point)

        def value(point):
            return loss_function(case)(*point, lengths)[0]

        @jax.jit
        def derivatives(point):
            return jax.jvp(jax.value_and_grad(value), (point,), (direction,))

        ahead, behind = (
            derivatives(jax.tree.map(lambda x, d, s=s: x + s * d, point, direction))[0]
            for s in (step, -step)
        )
        slopes = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)
        assert_close(derivatives(point)[1], slopes, 1e-5)


def test_bfloat16_is_close(case, params):
    given = inputs()
    low = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, given.xs))
    rounded = jax.tree.map(lambda x: x.astype(np.float32), low)
    ours = compiled(case)(low[0], Inputs(low[1], given.lengths))
    theirs = compiled(case)(rounded[0], Inputs(rounded[1], given.lengths))
    assert_close(floats(ours[:2]), floats(theirs[:2]), 0.08)
    assert all(
        np.isfinite(d.astype(np.float32)).all() and d.dtype == jnp.bfloat16
        for d in floats(ours[3:])
    )


def test_it_lowers_for_every_platform(case, params):
    run = jax.jit(lambda *args: tuple(differentiated(loss_function(case))(*args)))
    exported = jax.export.export(run, platforms=["cpu", "cuda", "tpu"])(params, inputs())
    assert "callback" not in exported.mlir_module()
    assert len(exported.out_avals) == len(jax.tree.leaves(compiled(case)(params, inputs())))


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="There is no accelerator.")
def test_the_accelerator_agrees_with_the_cpu(case, params):
    on_cpu = jax.device_put((params, inputs()), jax.devices("cpu")[0])
    assert_close(compiled(case)(params, inputs()), compiled(case)(*on_cpu), 1e-4)
