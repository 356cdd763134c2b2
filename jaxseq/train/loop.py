"""The one training loop."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxseq import parallel
from jaxseq.core.loops import count_blocks
from jaxseq.train import report
from jaxseq.train.batches import Batches
from jaxseq.train.checkpoints import Checkpoints, open_checkpoints
from jaxseq.train.checksums import checksum
from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.network import Network, published_weights
from jaxseq.train.plots import plot_curves
from jaxseq.train.predictor import Predictor
from jaxseq.train.readers import Example, check_all, naming
from jaxseq.train.splits import checksums, read_splits
from jaxseq.train.tasks import TASKS
from jaxseq.train.update import make_optimizer, make_update


def train(config: Config, folder: RunFolder) -> None:
    """Trains, or resumes, and then scores the best weights."""
    began = time.perf_counter()
    splits = read_splits(config, folder.trained_labels())
    trainer = _Trainer(config, splits, folder)
    reading_seconds = time.perf_counter() - began
    report.say(", ".join(f"{len(x):,} {name} examples" for name, x in splits.items()))
    assets = trainer.task.inputs.assets
    origin = checksums(splits) | {"devices": jax.device_count()}
    if config.model.pretrained:
        origin["model.pretrained"] = checksum(assets, published_weights(trainer.task).values())
    with folder.claim(config, origin) if trainer.writes else contextlib.nullcontext():
        if trainer.writes:
            folder.write_vocabularies(trainer.task.vocabularies)
            for name, value in assets.items():
                folder.write_json(f"{name}.json", value)
        multihost_utils.sync_global_devices("claimed")
        with open_checkpoints(folder.path / "checkpoints") as checkpoints:
            trainer.fit(checkpoints)
        if trainer.writes:
            weights = trainer.network.adopt(folder.weights(), folder)
            metrics = _present(Predictor(trainer.task, trainer.network, weights), splits)
            metrics["train"] = trainer.position.speed() | {"reading_seconds": reading_seconds}
            trainer.write_log()
            folder.write("curves.png", plot_curves(trainer.position.log))
            folder.write_json("metrics.json", metrics)  # Last, so it shows that the run has ended.
        multihost_utils.sync_global_devices("scored")


def _present(best: Predictor, splits: dict[str, list[Example]]) -> dict[str, Any]:
    """Prints a few predictions, and returns the metrics of the splits that were held out."""
    metrics = {}
    for name in filter(splits.__contains__, ("dev", "test")):
        predictions = best.run(splits[name])
        metrics[name] = best.task.score(splits[name], predictions)
        pairs = list(zip(splits[name], predictions, strict=True))
        for pair in pairs[:: count_blocks(len(pairs), 5)] if name == "dev" else ():
            report.say("  " + best.task.show(*pair))
        report.say(f"{name}: {report.describe(metrics[name])}")
    return metrics


class _Trainer:
    def __init__(self, config: Config, splits: dict[str, list[Example]], folder: RunFolder) -> None:
        self.config, self.dev, self.folder = config.train, splits["dev"], folder
        self.writes = jax.process_index() == 0
        self.mesh = parallel.data_mesh()
        with naming(config.data.train):
            self.task = task = TASKS[config.task].fit(config, splits["train"])
        for name, examples in splits.items():
            check_all(getattr(config.data, name) or config.data.train, examples, task.inputs.check)
        rows = [task.inputs.encode(x) | task.targets(x) for x in splits["train"]]
        depths = task.inputs.depths | ({"labels": 1} if "labels" in rows[0] else {})
        slots = count_blocks(min(self.config.batch_size, len(splits["train"])), self.mesh.size)
        self.batcher = Batches(
            rows,
            depths,
            slots,
            epochs=self.config.epochs,
            seed=self.config.seed,
            num_shards=self.mesh.size,
        )

    def fit(self, checkpoints: Checkpoints) -> None:
        self.network, config = Network(self.task), self.config
        steps = config.epochs * len(self.batcher.plan(0))
        optimizer = make_optimizer(config, steps, fine_tunes=self.task.inputs.start is not None)
        self.update = make_update(self.network, optimizer, self.mesh, config.seed)
        weights = self.network.draw()
        fresh = jax.device_get((weights, jax.jit(optimizer.init)(weights)))
        self.state, self.position = checkpoints.resume(parallel.replicate(fresh, self.mesh))
        if self.position.step:
            report.say(f"Resuming after step {self.position.step:,}.")
        self._recover_best(checkpoints)
        saved_at = time.monotonic()
        while self.position.epoch < config.epochs:
            for _ in self._run_epoch():
                if self._all_agree(time.monotonic() - saved_at >= config.checkpoint_seconds):
                    self._check_weights()
                    checkpoints.save(self.state, self.position)
                    saved_at = time.monotonic()
            self._check_weights()
            self._end_epoch()
            checkpoints.save(self.state, self.position)

    def _run_epoch(self) -> Iterator[None]:
        """Takes the steps that are left of this epoch, and yields between them."""
        position, began = self.position, time.perf_counter()
        plan = self.batcher.plan(position.epoch)
        with report.progress_bar() as bar:
            title = f"epoch {position.epoch + 1}/{self.config.epochs}"
            row = bar.add_task(title, total=len(plan), completed=position.batch, status="compiling")
            for indices in plan[position.batch :]:
                batch = self.batcher.gather(indices)
                shards = parallel.shard(batch, self.mesh)
                position.input_seconds += time.perf_counter() - began
                self.state, result = self.update(self.state, shards, np.int32(position.step))
                if not math.isfinite(loss := float(result)):
                    raise self._diverged(f"the loss is {loss}")
                position.step, position.batch = position.step + 1, position.batch + 1
                position.loss_sum += loss
                position.tokens += int(batch.data["tokens"].innermost.lengths.sum())
                position.seconds += time.perf_counter() - began
                bar.update(row, advance=1, status=self._status())
                if position.batch < len(plan):
                    yield
                began = time.perf_counter()

    def _end_epoch(self) -> None:
        position = self.position
        entry = {
            "epoch": position.epoch + 1,
            "step": position.step,
            "loss": position.loss_sum / position.batch,
        }
        line = f"epoch {entry['epoch']}: {self._status()}"
        position.log.append(entry)
        position.epoch, position.batch, position.loss_sum = position.epoch + 1, 0, 0.0
        if position.epoch % self.config.evaluate_every == 0 or position.epoch == self.config.epochs:
            weights = jax.device_get(self.state[0])
            position.log[-1]["dev"] = dev = Predictor(self.task, self.network, weights).score(
                self.dev
            )
            line += f", dev {report.describe(dev)}"
            if self.writes and self._best_step() == position.step:
                self.folder.write_weights(weights)
        report.say(line)
        if self.writes:
            self.write_log()

    def write_log(self) -> None:
        lines = (json.dumps(entry) + "\n" for entry in self.position.log)
        self.folder.write("log.jsonl", "".join(lines).encode())

    def _best_step(self) -> int | None:
        """The last of the steps with the best dev score, if any has a score yet."""
        sign = 1 if self.task.higher_is_better else -1
        name = self.task.main_metric
        scored = [entry for entry in self.position.log if name in entry.get("dev", ())]
        scores = [(sign * x["dev"][name], x["step"]) for x in scored]
        return max(scores)[1] if scores else None

    def _recover_best(self, checkpoints: Checkpoints) -> None:
        """Replaces best weights that are gone or damaged, or stops before more time is spent."""
        if (step := self._best_step()) is None:
            return
        fault = None
        try:
            self.folder.weights()
        except UserError as error:
            fault = error
        if not self._all_agree(fault is not None):
            return
        if not (restored := checkpoints.restore(step, self.state)):
            raise UserError(
                f"{self.folder.path / 'best.safetensors'}: it is gone or damaged, and no "
                f"checkpoint holds the best step, {step:,}. Put the file back, or delete "
                f"{self.folder.path / 'checkpoints'} to train from the start."
            ) from fault
        if self.writes:
            self.folder.write_weights(jax.device_get(restored[0][0]))
        report.say(f"Restored best.safetensors from the checkpoint of step {step:,}.")

    def _status(self) -> str:
        at = self.position
        return f"loss {at.loss_sum / at.batch:.4f}, {at.tokens / at.seconds:,.0f} tokens/s"

    def _all_agree(self, due: bool) -> bool:
        """Hosts must save and restore together, so the first one decides."""
        return due if jax.process_count() == 1 else bool(multihost_utils.broadcast_one_to_all(due))

    def _check_weights(self) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(self.state))):
            raise self._diverged("the weights are not finite")

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"{self.folder.path}: {sign} after {self.position.step:,} steps. The last good "
            "checkpoint is kept; try a lower `train.learning_rate` in a new run."
        )
