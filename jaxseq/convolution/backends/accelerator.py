"""For GPUs and TPUs: one call of the platform's own convolution."""

from jaxtyping import Array

from jaxseq.convolution.backends.reference import Convolution, ReferenceConvolution
from jaxseq.convolution.backends.spaced import convolve_spaced, gaps_are_small
from jaxseq.core.autodiff import pull_back
from jaxseq.core.backends import Kernel


class AcceleratorConvolution(Kernel[Convolution, Array]):
    def forward(self, inputs: Convolution, save: bool) -> tuple[Array, None]:
        return _convolve(inputs), None

    def backward(
        self, inputs: Convolution, outputs: Array, saved: None, cotangents: Array
    ) -> Convolution:
        return pull_back(_convolve, (inputs,), cotangents)[0]


def _convolve(inputs: Convolution) -> Array:
    small = gaps_are_small(inputs.sliding)
    return convolve_spaced(inputs) if small else ReferenceConvolution()(inputs)
