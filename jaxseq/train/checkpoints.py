"""Everything that a run needs to go on exactly where it stopped."""

import dataclasses
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp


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

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, state: Any, position: Position) -> None:
        items = {
            "state": ocp.args.StandardSave(state),
            "position": ocp.args.JsonSave(vars(position)),
        }
        self._manager.save(position.step, args=ocp.args.Composite(**items))

    def restore(self, state: Any) -> tuple[Any, Position]:
        """Returns the latest checkpoint or, if there is none, `state` and the start."""
        if (step := self._manager.latest_step()) is None:
            return state, Position()
        items = {"state": ocp.args.StandardRestore(state), "position": ocp.args.JsonRestore()}
        restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return restored["state"], Position(**restored["position"])

    def close(self) -> None:
        self._manager.close()
