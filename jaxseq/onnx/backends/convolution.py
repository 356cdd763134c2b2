"""A convolution as one native `Conv` node."""

from jaxtyping import Array

from jaxseq.convolution.backends.reference import Convolution
from jaxseq.convolution.backends.spaced import convolve_spaced
from jaxseq.convolution.conv import CONVOLUTION
from jaxseq.core.backends import Backend


class OnnxConvolution(Backend[Convolution, Array]):
    def __call__(self, inputs: Convolution) -> Array:
        return convolve_spaced(inputs)


CONVOLUTION.backends["onnx"] = OnnxConvolution()
