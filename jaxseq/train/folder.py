"""The files of a run. Each is replaced whole, so a run that is killed leaves none half written."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pydantic
import safetensors.numpy

from jaxseq.core.files import PARTIAL
from jaxseq.train.checksums import checksum
from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.vocabulary import Vocabulary
from jaxseq.train.writing import replace_file

FORMAT_VERSION = 2
"""Format 1 has no checksums, and its weights have the names that `upgrade_state` translates."""
_LOCK = ".lock"
_PART_OF_THE_MODEL = "vocabularies.json", "scaling.json", "pretrained.json", "tokenizer.json"
_VOCABULARIES = pydantic.TypeAdapter(dict[str, list[str]])


class RunFolder:
    """A run's folder, whose files `docs/training.md` lists."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def claim(self, config: Config, origin: dict[str, Any]) -> Iterator[None]:
        """Starts a run here, or checks that the one here is the same, and keeps others out.

        `origin` has whatever else decides the result, such as checksums of the data.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in self.path.iterdir()} - {_LOCK, "run.json" + PARTIAL}
        if names and "run.json" not in names:
            raise UserError(f"{self.path}: it holds other files and no run; choose another --out.")
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"{self.path}: another process is training this run.") from None
        with lock:
            if (self.path / "run.json").exists():
                self._check_same(config, origin)
                run = self._run()
            else:
                run = {"format_version": None, "config": config.model_dump(), "origin": origin}
            # An older run is marked too, since whatever training adds to it is in today's format.
            if run["format_version"] != FORMAT_VERSION:
                self.write_json("run.json", run | {"format_version": FORMAT_VERSION})
            yield

    def config(self) -> Config:
        try:
            return Config.model_validate(self._run()["config"])
        except KeyError, pydantic.ValidationError:
            raise UserError(f"{self.path / 'run.json'}: its config is damaged.") from None

    def vocabularies(self) -> dict[str, Vocabulary]:
        with contextlib.suppress(pydantic.ValidationError):
            lists = _VOCABULARIES.validate_python(self.read_json("vocabularies.json"))
            if lists.keys() == {"tokens", "characters", "labels"} and all(lists.values()):
                return {name: Vocabulary(tokens) for name, tokens in lists.items()}
        raise UserError(f"{self.path / 'vocabularies.json'}: it is damaged.")

    def trained_labels(self) -> set[str]:
        """The labels of the run that is here, if there is one."""
        try:
            return set(self.vocabularies()["labels"].tokens)
        except UserError:  # Training writes the vocabularies again.
            return set()

    def write_vocabularies(self, vocabularies: dict[str, Vocabulary]) -> None:
        self.write_json("vocabularies.json", {name: x.tokens for name, x in vocabularies.items()})

    def weights(self) -> dict[str, np.ndarray]:
        """The best weights, if they and the files that go with them are as they were written."""
        path = self.path / "best.safetensors"
        try:  # It is read in one go, because a run that is training may replace it at any time.
            content = path.read_bytes()
            weights = safetensors.numpy.load(content)
        except FileNotFoundError:
            raise UserError(
                f"{path}: there is no such file. Training writes it after the first dev score, "
                "and restores it from a checkpoint if it can."
            ) from None
        except (safetensors.SafetensorError, KeyError) as error:
            raise UserError(f"{path}: it is damaged: {error}.") from None
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        expected = self._checksums(weights)
        stored = expected | (header.get("__metadata__") or {})  # Format 1 has no checksums.
        if stored["weights"] != expected["weights"]:
            raise UserError(f"{path}: it is damaged: its checksum is wrong.")
        if not _could_be_trained(weights):
            raise UserError(f"{path}: it is damaged: it has weights that training cannot give.")
        for name in expected:
            if stored[name] != expected[name]:
                raise UserError(f"{self.path / name}: it has changed since training.")
        return weights

    def write_weights(self, weights: dict[str, Any]) -> None:
        arrays = {name: np.array(weight, order="C") for name, weight in weights.items()}
        content = safetensors.numpy.save(arrays, self._checksums(arrays))
        self.write("best.safetensors", content)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        replace_file(self.path / name, content)

    def _checksums(self, weights: dict[str, np.ndarray]) -> dict[str, str]:
        """They go in the weights' own header, so that one write replaces both."""
        names = sorted(weights)
        files = [name for name in _PART_OF_THE_MODEL if (self.path / name).exists()]
        return {"weights": checksum(names, map(weights.__getitem__, names))} | {
            name: checksum(self.read_json(name)) for name in files
        }

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError, NotADirectoryError:
            raise UserError(f"{self.path}: not a run folder, since it has no {name}.") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.path / name}: it is damaged: {error}.") from None

    def _run(self) -> dict[str, Any]:
        run = self.read_json("run.json")
        version = run.get("format_version") if isinstance(run, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{self.path}: it has format {version}, and this jaxseq reads 1-{FORMAT_VERSION}."
            )
        return run

    def _check_same(self, config: Config, origin: dict[str, Any]) -> None:
        was = dict(self.config().settings())
        now = dict(config.settings())
        # A file may move: `origin` identifies it by what it holds.
        keys = [key for key in now if key not in origin and was[key] != now[key]]
        changes = [f"`{key}` was {was[key]!r} and is now {now[key]!r}" for key in keys]
        if not isinstance(stored := self._run().get("origin"), dict):
            raise UserError(f"{self.path / 'run.json'}: its checksums are damaged.")
        changes += [f"`{key}` has changed" for key, x in origin.items() if stored.get(key) != x]
        if changes:
            raise UserError(
                f"{self.path}: it holds another run: {'; '.join(changes)}. Choose another --out."
            )


def _could_be_trained(weights: dict[str, np.ndarray]) -> bool:
    """Catches the usual damage to a file with no checksum: NaN, or a matrix wiped to zeros."""
    drawn = [x for name, x in weights.items() if name.endswith(("kernel", "embedding")) and x.size]
    return all(np.isfinite(x).all() for x in weights.values()) and all(x.any() for x in drawn)
