"""Several batches with the same lengths, as one batch whose tokens are pytrees."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxseq.core.checks import Axes, Lengths
from jaxseq.ragged.forms import Form, Sequences, as_form, check_alike
from jaxseq.ragged.segments import Segments, arange, take_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batches:
    """Batches in one form. Results take the capacity of the first."""

    forms: list[Form]
    same_lengths: Array | bool

    @classmethod
    def of(
        cls,
        axes: Axes,
        batches: Mapping[str, Sequences],
        lengths: Lengths | None,
        *,
        batch_first: bool,
        token: str = "...",
        kind: Any = None,
    ) -> Batches:
        """Checks each batch, under the name of its argument, and that their lengths agree."""
        forms = {
            name: as_form(
                axes, (name, "lengths"), x, lengths, token=token, batch_first=batch_first, kind=kind
            )
            for name, x in batches.items()
        }
        first, *others = forms
        same_lengths = True
        for other in others:
            same_lengths &= check_alike(axes, (first, other), forms[first], forms[other])
        return cls(list(forms.values()), same_lengths)

    def open(self) -> tuple[list[Array], Segments]:
        """Returns each batch's rows. The segments are valid only if all the lengths were."""
        (first, segments), *others = (form.open() for form in self.forms)
        xs, valid = [first], segments.valid & self.same_lengths
        for x, its_segments in others:
            same_rows = x.shape[0] == first.shape[0]
            xs.append(x if same_rows else take_rows(x, arange(first.shape[0])))
            valid &= its_segments.valid
        return xs, segments._replace(valid=valid)
