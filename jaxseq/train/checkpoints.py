"""Everything that a run needs to go on exactly where it stopped."""

import contextlib
import dataclasses
import errno
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxseq.interop import upgrade_state
from jaxseq.train import report
from jaxseq.train.checksums import checksum
from jaxseq.train.errors import UserError

_BYTES_OF_METADATA = 2048  # For each array, with room to spare.


@dataclasses.dataclass
class Position:
    """The place in the data. Shuffling and dropout are functions of it and of the seed."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    loss_sum: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    log: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def speed(self) -> dict[str, float]:
        return {
            "steps": self.step,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "batching_seconds": self.input_seconds,
        }


class Checkpoints:
    """The last two Orbax checkpoints. One that was cut short is never seen."""

    def __init__(self, folder: Path, manager: ocp.CheckpointManager) -> None:
        self._folder, self._manager = folder, manager

    def save(self, state: object, position: Position) -> None:
        saved = vars(position) | {"checksum": _checksum(state, position)}
        items = {"state": ocp.args.StandardSave(state), "position": ocp.args.JsonSave(saved)}
        try:
            _check_room(self._folder, state)
            self._manager.save(position.step, args=ocp.args.Composite(**items))
        except (OSError, ValueError) as error:  # TensorStore raises the second for any fault.
            raise UserError(
                f"{self._folder}: cannot write a checkpoint: {_cause(error)}. "
                "The same command goes on from the last one."
            ) from None

    def resume[State](self, state: State) -> tuple[State, Position]:
        """Returns the latest sound checkpoint or, if there are none, `state` and the start."""
        steps = sorted(self._manager.all_steps(), reverse=True)
        for index, step in enumerate(steps):
            if restored := self.restore(step, state):
                for damaged in steps[:index]:  # Orbax would not save these steps again.
                    report.say(f"The checkpoint of step {damaged:,} is damaged, and is dropped.")
                    self._manager.delete(damaged)
                return restored
        if steps:
            raise UserError(
                f"{self._folder}: every checkpoint is damaged or cannot be read. "
                "Delete this folder to train from the start."
            )
        return state, Position()

    def restore[State](self, step: int, like: State) -> tuple[State, Position] | None:
        """Returns the checkpoint of a step, unless it is gone or damaged."""

        def read(name: str, how: ocp.args.CheckpointArgs) -> Any:
            return self._manager.restore(step, args=ocp.args.Composite(**{name: how}))[name]

        try:
            saved = dict(read("position", ocp.args.JsonRestore()))
            expected = saved.pop("checksum", None)
            position = Position(**saved)
            if expected is None:  # Format 1.
                state = upgrade_state(read("state", ocp.args.StandardRestore()), like)
            else:
                state = read("state", ocp.args.StandardRestore(like))
        except Exception:  # Orbax has no error of its own, and raises all kinds for damaged files.
            return None
        is_sound = position.step == step and expected in (None, _checksum(state, position))
        return (state, position) if is_sound else None


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
    """The checkpoints in a folder, which need not exist yet."""
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Orbax logs a traceback for each fault that it also raises.
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        path = folder.resolve()
        if re.search(r"[][*?%#|\udc80-\udcff]", str(path)):
            # Orbax reads a path as a glob pattern and as a URL, so it gets one with a plain name.
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), folder.name)
            link.symlink_to(path, target_is_directory=True)
            path = link
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        manager = ocp.CheckpointManager(path, options=options)
        stack.callback(manager.close)
        yield Checkpoints(folder, manager)


def _check_room(folder: Path, state: object) -> None:
    """Fails on a full disk before Orbax does, whose threads then print a traceback each."""
    size = sum(leaf.nbytes + _BYTES_OF_METADATA for leaf in jax.tree.leaves(state))
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except AttributeError:  # Not every system can reserve space,
            pass
        except OSError as error:  # and not every file system.
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise


def _checksum(state: object, position: Position) -> str:
    return checksum(vars(position), jax.device_get(jax.tree.leaves(state)))


def _cause(error: Exception) -> str:
    """The system's own words for a fault, which TensorStore buries in a long message."""
    usual = map(os.strerror, (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EACCES, errno.EROFS))
    return next((words for words in usual if words in str(error)), str(error)[:300])
