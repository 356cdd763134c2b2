"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy

from jaxseq.models.config import Config

type Tensors = dict[str, np.ndarray]
"""Weights on the host, under PyTorch's names and in its layouts."""

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"

_COMPANIONS = (
    "generation_config.json",
    "preprocessor_config.json",
    # The tokenizer.
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    # What sentence-transformers does around the model.
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
)


class Companions:
    """The small files beside the weights. They are held in memory, so the folder may go away."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)

    def __hash__(self) -> int:
        return hash(tuple(self.files))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Companions) and self.files == other.files)

    def __repr__(self) -> str:
        return f"Companions({list(self.files)})"

    def text(self, name: str) -> str:
        return self.files[name].decode()

    def config(self, name: str) -> Config:
        """The settings in a JSON file, or none if there is no such file."""
        return Config(json.loads(self.files.get(name, b"{}")), name)


class Checkpoint:
    """Reads a checkpoint. Weights are downloaded only when they are asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name = os.fspath(name_or_folder)
        self._on_hub = not Path(self.name).is_dir()
        if self._on_hub:
            is_path = self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1
            if is_path or not isinstance(name_or_folder, str):
                raise FileNotFoundError(f"There is no folder {self.name}.")
            self._revision = revision
            self.folder = self._download(["config.json", _INDEX, *_COMPANIONS])
            self._revision = self.folder.name  # The commit, so that the weights are of the same.
        elif revision is not None:
            raise ValueError(f"`revision` is for the Hub, but {self.name} is a folder.")
        else:
            self.folder = Path(self.name)

    def config(self) -> Config:
        return Config(json.loads(self._file("config.json").read_bytes()))

    def companions(self) -> Companions:
        paths = {name: self.folder / name for name in _COMPANIONS}
        return Companions({name: x.read_bytes() for name, x in paths.items() if x.is_file()})

    def tensors(self) -> Tensors:
        shards = [_WEIGHTS]
        if not (self.folder / _WEIGHTS).is_file() and (self.folder / _INDEX).is_file():
            shards = sorted(set(json.loads(self._file(_INDEX).read_bytes())["weight_map"].values()))
        if outside := [name for name in shards if Path(name).name != name]:
            raise ValueError(f"{_INDEX} of {self.name} points outside its folder: {outside[0]}.")
        if self._on_hub:
            self._download(shards)
        tensors: Tensors = {}
        for path in map(self._file, shards):
            try:
                tensors |= safetensors.numpy.load_file(path)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
        return tensors

    def _download(self, names: Iterable[str]) -> Path:
        # One worker keeps to the connection that listed the files. Opening another fails in httpx2
        # if HF_HUB_ETAG_TIMEOUT is very large.
        return Path(
            huggingface_hub.snapshot_download(
                self.name, revision=self._revision, allow_patterns=list(names), max_workers=1
            )
        )

    def _file(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            why = " Weights in other formats are not read, since loading a pickle can run code."
            raise FileNotFoundError(f"{self.name} has no {name}.{why if name == _WEIGHTS else ''}")
        return self.folder / name


def write_checkpoint(
    folder: Path, config: Config, companions: Companions, tensors: Tensors
) -> None:
    """Writes every file aside first, so that a full disk cannot damage an earlier checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    files = companions.files | {"config.json": config.text.encode()}
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as aside:
        contiguous = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
        safetensors.numpy.save_file(contiguous, Path(aside, _WEIGHTS), metadata={"format": "pt"})
        for name, content in files.items():
            Path(aside, name).parent.mkdir(exist_ok=True)
            Path(aside, name).write_bytes(content)
        # safetensors leaves its file readable by its owner alone.
        Path(aside, _WEIGHTS).chmod(Path(aside, "config.json").stat().st_mode)
        for name in [_WEIGHTS, *files]:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(aside, name).replace(folder / name)
