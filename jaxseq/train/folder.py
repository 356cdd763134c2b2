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

from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.vocabulary import Vocabulary

FORMAT_VERSION = 1
_LOCK, _PARTIAL = ".lock", ".partial"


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
        names = {file.name for file in self.path.iterdir()} - {_LOCK, "run.json" + _PARTIAL}
        if names and "run.json" not in names:
            raise UserError(f"{self.path}: it holds other files and no run; choose another --out.")
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"{self.path}: another process is training this run.") from None
        with lock:
            if (self.path / "run.json").exists():
                self._check_same(config, origin)
            else:
                run = {
                    "format_version": FORMAT_VERSION,
                    "config": config.model_dump(),
                    "origin": origin,
                }
                self.write_json("run.json", run)
            yield

    def config(self) -> Config:
        try:
            return Config.model_validate(self._run()["config"])
        except (KeyError, pydantic.ValidationError):
            raise UserError(f"{self.path / 'run.json'}: its config is damaged.") from None

    def vocabularies(self) -> dict[str, Vocabulary]:
        return {name: Vocabulary(x) for name, x in self._read_json("vocabularies.json").items()}

    def write_vocabularies(self, vocabularies: dict[str, Vocabulary]) -> None:
        self.write_json("vocabularies.json", {name: x.tokens for name, x in vocabularies.items()})

    def weights(self) -> dict[str, np.ndarray]:
        path = self.path / "best.safetensors"
        try:
            return safetensors.numpy.load_file(path)
        except FileNotFoundError:
            raise UserError(f"{self.path}: it has no weights yet; let training go on.") from None
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: it is damaged: {error}.") from None

    def write_weights(self, weights: dict[str, Any]) -> None:
        arrays = {name: np.array(weight, order="C") for name, weight in weights.items()}
        self.write("best.safetensors", safetensors.numpy.save(arrays))

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        partial = self.path / (name + _PARTIAL)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.path}: not a run folder, since it has no {name}.") from None
        except ValueError as error:
            raise UserError(f"{self.path / name}: it is damaged: {error}.") from None

    def _run(self) -> dict[str, Any]:
        run = self._read_json("run.json")
        if (
            version := run.get("format_version") if isinstance(run, dict) else None
        ) != FORMAT_VERSION:
            raise UserError(
                f"{self.path}: it has format {version}, and this jaxseq reads {FORMAT_VERSION}."
            )
        return run

    def _check_same(self, config: Config, origin: dict[str, Any]) -> None:
        was = dict(self.config().settings())
        now = dict(config.settings())
        # A file may move: `origin` identifies it by what it holds.
        keys = [key for key in now if key not in origin and was[key] != now[key]]
        changes = [f"`{key}` was {was[key]!r} and is now {now[key]!r}" for key in keys]
        changes += [
            f"`{key}` has changed" for key, x in self._run()["origin"].items() if origin[key] != x
        ]
        if changes:
            raise UserError(
                f"{self.path}: it holds another run: {'; '.join(changes)}. Choose another --out."
            )
