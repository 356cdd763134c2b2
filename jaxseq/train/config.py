"""What a config file may say."""

import difflib
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxseq.train.errors import UserError

Rate = Annotated[float, Field(ge=0, lt=1)]
Format = Literal["auto", "conll", "conllu", "csv", "tsv", "jsonl", "lexicon", "text"]
Splitting = Literal["words", "spaces", "characters"]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )


class Data(_Section):
    train: str
    dev: str | None = None
    test: str | None = None
    dev_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    format: Format = "auto"
    text: str = "text"
    label: str = "label"
    text_tokens: Literal[Splitting, "numbers"] = "spaces"
    label_tokens: Splitting = "spaces"
    exact_labels: bool = False
    lowercase: bool = False
    min_count: PositiveInt = 1
    max_length: PositiveInt = 10_000


class Model(_Section):
    pretrained: str | None = None
    truncate: bool = False
    encoder: Literal["lstm", "gru", "transformer"] = "lstm"
    features: PositiveInt = 128
    embedding_features: PositiveInt = 128
    character_features: NonNegativeInt = 0
    num_layers: PositiveInt = 1
    num_heads: PositiveInt = 4
    mlp_features: PositiveInt | None = None
    dropout_rate: Rate = 0.0
    token_dropout_rate: Rate = 0.0
    crf: bool = False
    document_layers: NonNegativeInt = 0
    decoder_layers: PositiveInt = 2
    beam_size: PositiveInt = 1
    max_output_length: PositiveInt = 128

    @pydantic.model_validator(mode="after")
    def _widths_divide(self) -> Self:
        if self.features % 2 or self.features % self.num_heads or self.character_features % 2:
            raise ValueError(
                "`features` must be a multiple of `num_heads`, and even like `character_features`"
            )
        return self


class Train(_Section):
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 2e-3
    pretrained_learning_rate: PositiveFloat = 1e-4
    warmup_fraction: Rate = 0.03
    weight_decay: NonNegativeFloat = 0.0
    max_gradient_norm: PositiveFloat = 1.0
    label_smoothing: Rate = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    evaluate_every: PositiveInt = 1
    checkpoint_seconds: NonNegativeFloat = 60.0


class Config(_Section):
    task: Literal["tagging", "classification", "seq2seq"]
    data: Data
    model: Model = Model()
    train: Train = Train()

    @pydantic.model_validator(mode="after")
    def _inputs_suit_the_task(self) -> Self:
        reads_numbers = self.data.text_tokens == "numbers"
        if self.task == "seq2seq" and (self.model.pretrained or reads_numbers):
            raise ValueError("`model.pretrained` and numbers are for classification and tagging")
        if self.model.pretrained and reads_numbers:
            raise ValueError("`model.pretrained` reads text, but `data.text_tokens` is `numbers`")
        if self.model.truncate and not self.model.pretrained:
            raise ValueError("`model.truncate` is for `model.pretrained`")
        return self

    def settings(self) -> Iterator[tuple[str, Any]]:
        """Every value, by its dotted key."""
        yield "task", self.task
        for section in _SECTIONS:
            yield from ((f"{section}.{key}", value) for key, value in getattr(self, section))


_SECTIONS: dict[str, type[_Section]] = {"data": Data, "model": Model, "train": Train}
_FIELDS: dict[str, Any] = {"task": Config.model_fields["task"]} | {
    f"{name}.{key}": field for name, x in _SECTIONS.items() for key, field in x.model_fields.items()
}


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Reads a TOML file or a shipped config by name, then applies overrides like `a.b=value`."""
    folder = resources.files("jaxseq.train") / "configs"
    shipped = {file.name.removesuffix(".toml"): file for file in folder.iterdir()}
    file = Path(source) if Path(source).is_file() else shipped.get(source)
    if file is None:
        names = ", ".join(sorted(shipped))
        raise UserError(f"{source}: no such config file. The shipped configs are {names}.")
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{source}: this is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source}: not valid TOML: {error}") from None
    settings.setdefault("data", {})
    for override in overrides:
        _override(settings, override)
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as error:
        raise UserError(f"{source}: {'; '.join(map(_explain, error.errors()))}.") from None


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"--set {override}: expected KEY=VALUE, such as data.train=FILE.")
    if key not in _FIELDS:
        raise UserError(f"--set: {_unknown(key)}.")
    try:
        value = pydantic.TypeAdapter(_FIELDS[key].annotation).validate_python(text)
    except pydantic.ValidationError as error:
        raise UserError(f"--set {override}: {error.errors()[0]['msg']}.") from None
    section, _, name = key.rpartition(".")
    table = settings.setdefault(section, {}) if section else settings
    if isinstance(table, dict):  # Anything else fails validation.
        table[name] = value


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return _unknown(key)
    if problem["type"] == "missing":
        return f"`{key}` is missing; write it in the file or pass --set {key}=..."
    cause = problem["msg"].removeprefix("Value error, ")
    return f"`{key}`: {cause}" if key else cause


def _unknown(key: str) -> str:
    close = difflib.get_close_matches(key.lower(), [*_FIELDS, *_SECTIONS], n=1)
    return f"there is no setting `{key}`" + "".join(f" (did you mean `{name}`?)" for name in close)
