"""PyTorch as the oracle. Importing this skips a test file where torch is not installed."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseq
from tests.helpers import assert_close, score

torch = pytest.importorskip("torch")
torch.set_num_threads(1)


def randomise(module):
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data = 0.4 * torch.randn(weight.shape, generator=generator)
    return module


def tensor(x):
    return torch.tensor(np.asarray(x), requires_grad=np.asarray(x).dtype.kind == "f")


def assert_matches(module, theirs, ours, *inputs, tolerance=1e-4, jit=jax.jit):
    """Compares `theirs(*tensors)` with `ours(converted module, *arrays)`, gradients too."""
    tensors = jax.tree.map(tensor, inputs)
    expected = jax.tree.leaves(theirs(*tensors))
    sum(y.sin().sum() for y in expected).backward()
    graph, state = nnx.split(converted := jaxseq.interop.from_torch(module))

    def loss(state, inputs):
        outputs = ours(nnx.merge(graph, state), *inputs)
        return score(outputs), outputs

    (d_state, d_inputs), outputs = jit(jax.grad(loss, (0, 1), has_aux=True))(state, inputs)
    assert_close(outputs, [y.detach() for y in expected], tolerance)
    assert_close(d_inputs, [x.grad for x in jax.tree.leaves(tensors)], tolerance)
    nnx.update(converted, d_state)
    gradients = jaxseq.interop.state_dict(converted)
    for name, weight in module.named_parameters():
        # We keep one bias for both of PyTorch's, apart from the GRU's last gate.
        shared = len(weight) * 2 // 3 if "GRU" in type(module).__name__ else len(weight)
        own = slice(shared if "bias_hh" in name else 0, None)
        assert_close(gradients[name][own], weight.grad[own], tolerance)
