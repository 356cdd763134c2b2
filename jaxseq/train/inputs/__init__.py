"""What a model reads: words of a vocabulary, frames of numbers, or a published model's pieces."""

from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.inputs.base import Inputs
from jaxseq.train.inputs.signals import Signals
from jaxseq.train.inputs.words import Words

__all__ = ["Inputs", "inputs_for"]


def inputs_for(config: Config) -> type[Inputs]:
    """The kind of input that a config asks for."""
    if not config.model.pretrained:
        return Signals if config.data.text_tokens == "numbers" else Words
    try:
        from jaxseq.train.inputs.pieces import Pieces  # It needs an optional extra.
    except ModuleNotFoundError as error:
        raise UserError(
            f"`model.pretrained` needs `{error.name}`; install jaxseq with its `models` extra."
        ) from None
    return Pieces
